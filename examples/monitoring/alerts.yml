# Example rules for Prometheus. List this file under rule_files.
groups:
  - name: ec2e
    rules:
      - alert: EC2EBrokerDown
        expr: ec2e_up == 0 or time() - ec2e_updated_timestamp_seconds > 120 or absent(ec2e_up)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The EC2E broker is not running. Running jobs carry on, but none starts or is delivered."
      - alert: EC2EJobRouterDown
        expr: ec2e_job_router_up == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The Job Router is not running, so no new job reaches EC2."
      - alert: EC2ERouteBroken
        expr: max_over_time(ec2e_route_state{state="broken"}[10m]) == 1
        labels:
          severity: critical
        annotations:
          summary: "Route {{ $labels.route }} holds its jobs. Run ec2e check."
      - alert: EC2ERouteBlocked
        expr: ec2e_route_state{state="blocked"} == 1
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "AWS is refusing route {{ $labels.route }}. See ec2e status."
      - alert: EC2EBudgetNearlySpent
        expr: ec2e_spend_dollars / (ec2e_budget_dollars > 0) >= 0.8
        labels:
          severity: warning
        annotations:
          summary: "The budget of {{ $labels.scope }} {{ $labels.name }} is {{ $value | humanizePercentage }} spent."
      - alert: EC2EBudgetStopsJobs
        expr: ec2e_budget_waiting_jobs > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value }} jobs wait for the spent budget of {{ $labels.scope }} {{ $labels.name }}."
      - alert: EC2EProblem
        expr: ec2e_problems > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "ec2e status lists a problem."
      - alert: EC2ELaunchesFail
        expr: sum by (route, cause) (increase(ec2e_launch_failures_total[30m])) > 10
        labels:
          severity: warning
        annotations:
          summary: "Launches on route {{ $labels.route }} keep failing: {{ $labels.cause }}."
      - alert: EC2EManyReclaims
        expr: increase(ec2e_spot_reclaims_total[1h]) > 5
        labels:
          severity: warning
        annotations:
          summary: "EC2 keeps reclaiming the spot instances of route {{ $labels.route }}. Allow more types."
      - alert: EC2EAwsErrors
        expr: increase(ec2e_aws_errors_total{cause!="capacity"}[15m]) > 20
        labels:
          severity: warning
        annotations:
          summary: "Calls to AWS keep failing: {{ $labels.cause }}."
      - alert: EC2EScheddBacklog
        expr: ec2e_schedd_backlog > 2000
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The schedd is not keeping up with the broker's edits."
