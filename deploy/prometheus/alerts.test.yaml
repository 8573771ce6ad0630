# Run with: promtool test rules deploy/prometheus/alerts.test.yaml
# Samples are a minute apart. Each alert has a time when it fires, and a near miss when it doesn't.
rule_files: [alerts.yaml]

tests:
  - name: one replica goes, then the other
    interval: 1m
    input_series:
      - {series: 'up{job="trainshape", instance="a"}', values: 1x4 0x30}
      - {series: 'up{job="trainshape", instance="b"}', values: 1x19 0x15}
      - {series: 'up{job="other", instance="c"}', values: 1x35}
    alert_rule_test:
      - {alertname: TrainshapeReplicaDown, eval_time: 14m}
      - alertname: TrainshapeReplicaDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: ticket, job: trainshape, instance: a}
            exp_annotations: {summary: a doesn't answer.}
      - {alertname: TrainshapeDown, eval_time: 21m}
      - alertname: TrainshapeDown
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations: {summary: No replica answers.}

  - name: every pod is deleted, so there is nothing to scrape
    interval: 1m
    input_series:
      - {series: 'up{job="trainshape", instance="a"}', values: 1x4 stale}
    alert_rule_test:
      - alertname: TrainshapeDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations: {summary: No replica answers.}

  - name: the database blinks, and later goes
    interval: 1m
    input_series:
      - {series: 'trainshape_database_up{job="trainshape", instance="a"}', values: 1 0 1 1 0 0}
    alert_rule_test:
      - {alertname: TrainshapeDatabaseUnreachable, eval_time: 1m}
      - alertname: TrainshapeDatabaseUnreachable
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: page, job: trainshape, instance: a}
            exp_annotations: {summary: a can't reach the database.}

  - name: callers' mistakes and ended watches are no failures, but outages are
    interval: 1m
    input_series:
      - series: 'trainshape_calls_total{job="trainshape", method="SelectShape", code="OK"}'
        values: 0+50x50
      - series: 'trainshape_calls_total{job="trainshape", method="SelectShape", code="INVALID_ARGUMENT"}'
        values: 0+20x50
      - series: 'trainshape_calls_total{job="trainshape", method="WatchCatalog", code="UNAVAILABLE"}'
        values: 0+100x50
      - series: 'trainshape_calls_total{job="trainshape", method="SelectShape", code="UNAVAILABLE"}'
        values: 0+1x20 30+10x29
      - series: 'trainshape_calls_total{job="trainshape", method="SelectShape", code="RESOURCE_EXHAUSTED"}'
        values: 0+1x20 40+20x29
    alert_rule_test:
      - {alertname: TrainshapeCallsFailing, eval_time: 20m}
      - {alertname: TrainshapeOverloaded, eval_time: 20m}
      - alertname: TrainshapeCallsFailing
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: page, job: trainshape}
            exp_annotations: {summary: 10% of calls fail.}

  - name: an overloaded worker refuses few calls beside those that it serves
    interval: 1m
    input_series:
      - series: 'trainshape_calls_total{job="trainshape", method="SelectShape", code="OK"}'
        values: 0+600000x20
      - series: 'trainshape_calls_total{job="trainshape", method="SelectShape", code="RESOURCE_EXHAUSTED"}'
        values: 0+3000x20
    alert_rule_test:
      - alertname: TrainshapeOverloaded
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: page, job: trainshape}
            exp_annotations: {summary: At least 50 calls a second are turned away.}

  - name: large plans may be slow, but selections may not
    interval: 1m
    input_series:
      - series: 'trainshape_call_seconds_bucket{job="trainshape", method="SelectShape", le="0.25"}'
        values: 0+100x20 2095+95x29
      - series: 'trainshape_call_seconds_bucket{job="trainshape", method="SelectShape", le="1.0"}'
        values: 0+100x50
      - series: 'trainshape_call_seconds_bucket{job="trainshape", method="SelectShape", le="+Inf"}'
        values: 0+100x50
      - series: 'trainshape_call_seconds_bucket{job="trainshape", method="PlanLaunch", le="1.0"}'
        values: 0+100x50
      - series: 'trainshape_call_seconds_bucket{job="trainshape", method="PlanLaunch", le="+Inf"}'
        values: 0+100x50
    alert_rule_test:
      - {alertname: TrainshapeSelectionsSlow, eval_time: 20m}
      - alertname: TrainshapeSelectionsSlow
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: ticket, job: trainshape}
            exp_annotations: {summary: More than 1% of selections take over 250 ms.}

  - name: a few misses at night, many in a busy hour, and then a bad revocation
    interval: 1m
    input_series:
      - series: 'trainshape_calls_total{job="trainshape", method="SelectShape", code="OK"}'
        values: 0+1x30 120+90x29 2780+50x29
      - series: 'trainshape_calls_total{job="trainshape", method="SelectShape", code="NOT_FOUND"}'
        values: 0+1x30 40+10x29 380+50x29
      - series: 'trainshape_selection_misses_total{job="trainshape", constraint="state"}'
        values: 0+1x30 40+10x29 380+50x29
    alert_rule_test:
      - {alertname: TrainshapeSelectionsMissing, eval_time: 30m}
      - {alertname: TrainshapeSelectionsMissing, eval_time: 60m}
      - alertname: TrainshapeSelectionsMissing
        eval_time: 85m
        exp_alerts:
          - exp_labels: {severity: page, job: trainshape}
            exp_annotations: {summary: 50% of jobs find no shape.}

  - name: a single bug is reported, for an hour, and so is its return
    interval: 1m
    input_series:
      - series: 'trainshape_recheck_drops_total{job="trainshape"}'
        values: 0x9 1x90
      - series: 'trainshape_calls_total{job="trainshape", method="ListEvents", code="INTERNAL"}'
        values: _x10 1x79 2x10
    alert_rule_test:
      - {alertname: TrainshapeRecheckFailed, eval_time: 9m}
      - alertname: TrainshapeRecheckFailed
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: ticket, job: trainshape}
            exp_annotations: {summary: The database returned a shape that doesn't fit its job.}
      - {alertname: TrainshapeRecheckFailed, eval_time: 80m}
      - alertname: TrainshapeInternalError
        eval_time: 11m
        exp_alerts: &bug
          - exp_labels: {severity: ticket, job: trainshape, method: ListEvents}
            exp_annotations: {summary: ListEvents met a bug.}
      - {alertname: TrainshapeInternalError, eval_time: 80m}
      - {alertname: TrainshapeInternalError, eval_time: 95m, exp_alerts: *bug}

  - name: b is scraped a write before a, c is on a copy of the database, and d has lost it
    interval: 1m
    input_series:
      - {series: 'trainshape_catalog_revision{job="trainshape", instance="a"}', values: 11+1x20}
      - {series: 'trainshape_catalog_revision{job="trainshape", instance="b"}', values: 10+1x20}
      - {series: 'trainshape_catalog_revision{job="trainshape", instance="c"}', values: 11x20}
      - {series: 'trainshape_catalog_revision{job="trainshape", instance="d"}', values: 11x20}
      - {series: 'trainshape_database_up{job="trainshape", instance="a"}', values: 1x20}
      - {series: 'trainshape_database_up{job="trainshape", instance="b"}', values: 1x20}
      - {series: 'trainshape_database_up{job="trainshape", instance="c"}', values: 1x20}
      - {series: 'trainshape_database_up{job="trainshape", instance="d"}', values: 0x20}
    alert_rule_test:
      - {alertname: TrainshapeReplicasDisagree, eval_time: 5m}
      - alertname: TrainshapeReplicasDisagree
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: page, job: trainshape, instance: c}
            exp_annotations: {summary: c answers from an older catalog than another replica.}

  - name: a failover loses writes, and later the disks of the database and of the log fill
    interval: 1m
    input_series:
      - {series: 'trainshape_history_changes_total{job="trainshape", instance="a"}', values: 0x4 1x70}
      - {series: 'trainshape_database_failures_total{job="trainshape", work="write", kind="read_only"}', values: 0x4 3x70}
      - {series: 'trainshape_database_failures_total{job="trainshape", work="write", kind="full"}', values: 0x29 1x45}
      - {series: 'trainshape_log_lines_dropped_total{job="trainshape", instance="a"}', values: 0x29 9x45}
    alert_rule_test:
      - {alertname: TrainshapeHistoryChanged, eval_time: 4m}
      - alertname: TrainshapeHistoryChanged
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: page, job: trainshape}
            exp_annotations: {summary: The database has lost acknowledged writes.}
      - {alertname: TrainshapeWritesFailing, eval_time: 11m}
      - alertname: TrainshapeWritesFailing
        eval_time: 36m
        exp_alerts:
          - exp_labels: {severity: page, job: trainshape, kind: full}
            exp_annotations: {summary: The database refuses writes (full).}
      - {alertname: TrainshapeLogLost, eval_time: 29m}
      - alertname: TrainshapeLogLost
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: ticket, job: trainshape, instance: a}
            exp_annotations: {summary: a can't write its log.}
