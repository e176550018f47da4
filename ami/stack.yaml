AWSTemplateFormatVersion: "2010-09-09"
Description: What one EC2E broker needs in an AWS account. Made by ec2e setup, removed by ec2e teardown.

Parameters:
  BrokerId:
    Description: EC2E_BROKER_ID
    Type: String
    AllowedPattern: "[a-z0-9][a-z0-9-]{0,39}"
  BucketName:
    Description: EC2E_BUCKET
    Type: String
  RetentionDays:
    Description: When S3 deletes job files and logs that were left behind. It must outlast any job.
    Type: Number
    MinValue: 1
    Default: 30
  VpcId:
    Description: The VPC that instances run in
    Type: String
    AllowedPattern: vpc-\w+
  Subnets:
    Description: EC2E_SUBNETS, or empty for the default VPC's
    Type: String
    Default: ""
  InstanceRoleName:
    Description: An existing role for instances, or empty to make one
    Type: String
    Default: ""
  InstanceRolePath:
    Description: That role's path
    Type: String
    Default: /
  BrokerRoleName:
    Description: An existing role that the broker runs with, or empty to make a user for it
    Type: String
    Default: ""
  PermissionsBoundary:
    Description: The ARN of a policy that bounds the role and the user made here, or empty
    Type: String
    Default: ""
  MakeStatusQueue:
    Description: No if the broker has already made its own
    Type: String
    AllowedValues: ["Yes", "No"]
    Default: "Yes"

Conditions:
  NewInstanceRole: !Equals [!Ref InstanceRoleName, ""]
  NewBrokerUser: !Equals [!Ref BrokerRoleName, ""]
  Unbounded: !Equals [!Ref PermissionsBoundary, ""]
  NewStatusQueue: !Equals [!Ref MakeStatusQueue, "Yes"]

Resources:
  Bucket:
    Type: AWS::S3::Bucket
    Properties:
      BucketName: !Ref BucketName
      BucketEncryption:
        ServerSideEncryptionConfiguration:
          - ServerSideEncryptionByDefault: {SSEAlgorithm: AES256}
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true
      # Backstops: the broker deletes a job's files itself. The ledger never expires.
      LifecycleConfiguration:
        Rules:
          - Id: jobs
            Status: Enabled
            Prefix: !Sub ${BrokerId}/jobs/
            ExpirationInDays: !Ref RetentionDays
          - Id: logs
            Status: Enabled
            Prefix: !Sub ${BrokerId}/logs/
            ExpirationInDays: !Ref RetentionDays
          - Id: unfinished-uploads
            Status: Enabled
            AbortIncompleteMultipartUpload: {DaysAfterInitiation: 3}

  StatusQueue:
    Type: AWS::SQS::Queue
    Condition: NewStatusQueue
    UpdateReplacePolicy: Delete
    DeletionPolicy: Delete
    Properties:
      QueueName: !Sub ec2e_${BrokerId}_status
      MessageRetentionPeriod: 1209600
      SqsManagedSseEnabled: true
      VisibilityTimeout: 30

  SecurityGroup:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: EC2E instances, which accept no connection
      VpcId: !Ref VpcId

  InstanceRole:
    Type: AWS::IAM::Role
    Condition: NewInstanceRole
    Properties:
      PermissionsBoundary: !If [Unbounded, !Ref AWS::NoValue, !Ref PermissionsBoundary]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: ec2.amazonaws.com}
            Action: sts:AssumeRole

  InstanceProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      Roles:
        - !If [NewInstanceRole, !Ref InstanceRole, !Ref InstanceRoleName]

  InstancePolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Description: What an EC2E instance may do
      Roles:
        - !If [NewInstanceRole, !Ref InstanceRole, !Ref InstanceRoleName]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: ReadInputs
            Effect: Allow
            Action: s3:GetObject
            Resource:
              - !Sub arn:${AWS::Partition}:s3:::${BucketName}/${BrokerId}/agent/*
              - !Sub arn:${AWS::Partition}:s3:::${BucketName}/${BrokerId}/jobs/checkpoint/*
              - !Sub arn:${AWS::Partition}:s3:::${BucketName}/${BrokerId}/jobs/in/*
              - !Sub arn:${AWS::Partition}:s3:::${BucketName}/${BrokerId}/jobs/shared/*
          - Sid: WriteResults
            Effect: Allow
            Action: [s3:AbortMultipartUpload, s3:PutObject]
            Resource:
              - !Sub arn:${AWS::Partition}:s3:::${BucketName}/${BrokerId}/jobs/checkpoint/*
              - !Sub arn:${AWS::Partition}:s3:::${BucketName}/${BrokerId}/jobs/out/*
              - !Sub arn:${AWS::Partition}:s3:::${BucketName}/${BrokerId}/jobs/stream/*
              - !Sub arn:${AWS::Partition}:s3:::${BucketName}/${BrokerId}/logs/*
          # Without this, S3 answers "denied" for a key that does not exist.
          - Sid: TellMissingFromDenied
            Effect: Allow
            Action: s3:ListBucket
            Resource: !Sub arn:${AWS::Partition}:s3:::${BucketName}
          - Sid: TakeOrders
            Effect: Allow
            Action: [sqs:DeleteMessage, sqs:GetQueueUrl, sqs:ReceiveMessage]
            Resource: !Sub arn:${AWS::Partition}:sqs:${AWS::Region}:${AWS::AccountId}:ec2e_${BrokerId}_i-*
          - Sid: Report
            Effect: Allow
            Action: [sqs:GetQueueUrl, sqs:SendMessage]
            Resource: !Sub arn:${AWS::Partition}:sqs:${AWS::Region}:${AWS::AccountId}:ec2e_${BrokerId}_status

  # It has no access key: a stack would keep the secret where others can read it.
  BrokerUser:
    Type: AWS::IAM::User
    Condition: NewBrokerUser
    Properties:
      UserName: !Sub ${BucketName}-broker
      PermissionsBoundary: !If [Unbounded, !Ref AWS::NoValue, !Ref PermissionsBoundary]

  # EC2's resources are in any region, since each route may have its own.
  BrokerPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Description: What an EC2E broker may do
      Users: !If [NewBrokerUser, [!Ref BrokerUser], !Ref AWS::NoValue]
      Roles: !If [NewBrokerUser, !Ref AWS::NoValue, [!Ref BrokerRoleName]]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: ListFiles
            Effect: Allow
            Action: s3:ListBucket
            Resource: !Sub arn:${AWS::Partition}:s3:::${BucketName}
          - Sid: WriteFiles
            Effect: Allow
            Action: [s3:AbortMultipartUpload, s3:PutObject]
            Resource:
              - !Sub arn:${AWS::Partition}:s3:::${BucketName}/${BrokerId}/agent/*
              - !Sub arn:${AWS::Partition}:s3:::${BucketName}/${BrokerId}/jobs/in/*
              - !Sub arn:${AWS::Partition}:s3:::${BucketName}/${BrokerId}/jobs/shared/*
              - !Sub arn:${AWS::Partition}:s3:::${BucketName}/${BrokerId}/ledger/*
              - !Sub arn:${AWS::Partition}:s3:::${BucketName}/${BrokerId}/logs/*
          - Sid: ReadFiles
            Effect: Allow
            Action: s3:GetObject
            Resource:
              - !Sub arn:${AWS::Partition}:s3:::${BucketName}/${BrokerId}/jobs/*
              - !Sub arn:${AWS::Partition}:s3:::${BucketName}/${BrokerId}/ledger/*
              - !Sub arn:${AWS::Partition}:s3:::${BucketName}/${BrokerId}/logs/*
          - Sid: DeleteJobFiles
            Effect: Allow
            Action: s3:DeleteObject
            Resource: !Sub arn:${AWS::Partition}:s3:::${BucketName}/${BrokerId}/jobs/*
          - Sid: ListQueues
            Effect: Allow
            Action: sqs:ListQueues
            Resource: "*"
          - Sid: GiveOrders
            Effect: Allow
            Action: [sqs:CreateQueue, sqs:DeleteQueue, sqs:GetQueueUrl, sqs:SendMessage]
            Resource: !Sub arn:${AWS::Partition}:sqs:${AWS::Region}:${AWS::AccountId}:ec2e_${BrokerId}_i-*
          - Sid: TakeReports
            Effect: Allow
            Action: [sqs:CreateQueue, sqs:DeleteMessage, sqs:GetQueueUrl, sqs:ReceiveMessage]
            Resource: !Sub arn:${AWS::Partition}:sqs:${AWS::Region}:${AWS::AccountId}:ec2e_${BrokerId}_status
          - Sid: Look
            Effect: Allow
            Action:
              - ec2:DescribeImages
              - ec2:DescribeInstanceTypes
              - ec2:DescribeInstances
              - ec2:DescribeLaunchTemplates
              - ec2:DescribeRouteTables
              - ec2:DescribeSecurityGroups
              - ec2:DescribeSpotPriceHistory
              - ec2:DescribeSubnets
              - ec2:DescribeVpcEndpoints
              - iam:GetInstanceProfile
              - pricing:GetProducts
            Resource: "*"
          - Sid: ResolveImageAliases
            Effect: Allow
            Action: ssm:GetParameter
            Resource:
              - !Sub arn:${AWS::Partition}:ssm:*:*:parameter/aws/service/*
              - !Sub arn:${AWS::Partition}:ssm:*:${AWS::AccountId}:parameter/ec2e/*
          # CreateFleet also needs the permissions of RunInstances.
          - Sid: LaunchWith
            Effect: Allow
            Action: [ec2:CreateFleet, ec2:RunInstances]
            Resource:
              - !Sub arn:${AWS::Partition}:ec2:*::image/*
              - !Sub arn:${AWS::Partition}:ec2:*::snapshot/*
              - !Sub arn:${AWS::Partition}:ec2:*:*:network-interface/*
              - !Sub arn:${AWS::Partition}:ec2:*:*:security-group/*
              - !Sub arn:${AWS::Partition}:ec2:*:*:spot-instances-request/*
              - !Sub arn:${AWS::Partition}:ec2:*:*:subnet/*
              - !Sub arn:${AWS::Partition}:ec2:*:*:volume/*
          - Sid: CreateOnlyTagged
            Effect: Allow
            Action: [ec2:CreateFleet, ec2:CreateLaunchTemplate, ec2:RunInstances]
            Resource:
              - !Sub arn:${AWS::Partition}:ec2:*:${AWS::AccountId}:fleet/*
              - !Sub arn:${AWS::Partition}:ec2:*:${AWS::AccountId}:instance/*
              - !Sub arn:${AWS::Partition}:ec2:*:${AWS::AccountId}:launch-template/*
            Condition:
              StringEquals: {"aws:RequestTag/ec2e:broker": !Ref BrokerId}
          - Sid: TagOnlyWhenCreating
            Effect: Allow
            Action: ec2:CreateTags
            Resource: !Sub arn:${AWS::Partition}:ec2:*:${AWS::AccountId}:*/*
            Condition:
              StringEquals: {"ec2:CreateAction": [CreateFleet, CreateLaunchTemplate, RunInstances]}
          - Sid: UseOwnTemplates
            Effect: Allow
            Action: [ec2:CreateFleet, ec2:DeleteLaunchTemplate, ec2:RunInstances]
            Resource: !Sub arn:${AWS::Partition}:ec2:*:${AWS::AccountId}:launch-template/*
            Condition:
              StringEquals: {"aws:ResourceTag/ec2e:broker": !Ref BrokerId}
          - Sid: ManageOwnInstances
            Effect: Allow
            Action: [ec2:GetConsoleOutput, ec2:TerminateInstances]
            Resource: !Sub arn:${AWS::Partition}:ec2:*:${AWS::AccountId}:instance/*
            Condition:
              StringEquals: {"aws:ResourceTag/ec2e:broker": !Ref BrokerId}
          - Sid: GiveInstancesTheirRole
            Effect: Allow
            Action: iam:PassRole
            Resource: !If
              - NewInstanceRole
              - !GetAtt InstanceRole.Arn
              - !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role${InstanceRolePath}${InstanceRoleName}
            Condition:
              StringEquals: {"iam:PassedToService": ec2.amazonaws.com}

Outputs:
  Bucket:
    Description: EC2E_BUCKET
    Value: !Ref Bucket
  InstanceProfile:
    Description: EC2E_INSTANCE_PROFILE
    Value: !Ref InstanceProfile
  SecurityGroup:
    Description: EC2E_SECURITY_GROUPS
    Value: !GetAtt SecurityGroup.GroupId
  # The only use of Subnets, which ec2e setup keeps as a parameter so that its next run finds them.
  Network:
    Description: The VPC, then EC2E_SUBNETS
    Value: !Sub ${VpcId} ${Subnets}
