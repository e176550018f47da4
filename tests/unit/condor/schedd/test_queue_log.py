from ec2e.condor.schedd.queue_log import QueueLog


def test_only_known_jobs_new_ads_clusters_and_routing_count_as_changes(tmp_path):
    path = tmp_path / "job_queue.log"
    path.write_text("103 9.9 EC2Route 1\n")
    queue_log = QueueLog(str(path))
    with path.open("a") as log:
        log.write(
            '105\n103 0.0 NextClusterNum 7\n103 1.0 JobPrio 1\n103 2.0 JobPrio 1\n103 3.0 ec2route "x"\n'
        )
        log.write("101 4.0 Job Machine\n103 05.-1 JobPrio 1\n102 1.")
        log.flush()
        assert queue_log.changes({"1.0", "1.1"}) == {"1.0", "3.0", "4.0", "5.-1"}
        log.write("1\n106\n")
    assert queue_log.changes({"1.0", "1.1"}) == {"1.1"}
    assert not queue_log.replaced()
    (tmp_path / "new").touch()
    (tmp_path / "new").rename(path)
    assert queue_log.replaced()
