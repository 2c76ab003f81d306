# For `promtool test rules`. In each test `a` must raise the alert, and the other nodes must not.
rule_files: [../../monitoring/placerd-alerts.yml]
evaluation_interval: 1m

tests:
  - name: down, but not for a restart
    interval: 1m
    input_series:
      - {series: 'up{job="placerd",instance="a"}', values: 1 0 0 0}
      - {series: 'up{job="placerd",instance="b"}', values: 1 0 1 0}
      - {series: 'up{job="other",instance="c"}', values: 0x3}
    alert_rule_test:
      - alertname: PlacerdDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: placerd, instance: a, severity: critical}
            exp_annotations: {summary: "a does not answer. See `journalctl -u placerd` there."}

  - name: hot or shedding, but not at the limit
    interval: 1m
    input_series:
      - {series: 'placerd_temperature_celsius{instance="a"}', values: 80x3}
      - {series: 'placerd_temperature_celsius{instance="a2"}', values: 74x3}
      - {series: 'placerd_temperature_celsius{instance="b"}', values: 76x3}
      - {series: 'placerd_temperature_limit_celsius{instance="a"}', values: 75x3}
      - {series: 'placerd_temperature_limit_celsius{instance="a2"}', values: 75x3}
      - {series: 'placerd_temperature_limit_celsius{instance="b"}', values: 75x3}
      - {series: 'placerd_shedding{instance="a2"}', values: 1x3}
      - {series: 'placerd_shedding{instance="b"}', values: 0x3}
    alert_rule_test:
      - {alertname: PlacerdHot, eval_time: 1m, exp_alerts: []}
      - alertname: PlacerdHot
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: a stays at 80 °C. Check its cooling.}
          - exp_labels: {instance: a2, severity: critical}
            exp_annotations: {summary: a2 stays at 74 °C. Check its cooling.}

  - name: one sag of the supply, but not other throttling
    interval: 1m
    input_series:
      - {series: 'placerd_throttled{instance="a",reason="under_voltage"}', values: 0 1 0x15}
      - {series: 'placerd_throttled{instance="b",reason="throttled"}', values: 1x15}
    alert_rule_test:
      - alertname: PlacerdUnderVoltage
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: a, reason: under_voltage, severity: warning}
            exp_annotations: {summary: a lacks power. Check its supply and cable.}
      - {alertname: PlacerdUnderVoltage, eval_time: 15m, exp_alerts: []}

  - name: a lost peer, but not a node that was always alone, nor a lost broker
    interval: 1m
    input_series:
      - {series: 'placerd_peers{instance="a"}', values: 2 1x4 2}
      - {series: 'placerd_peers{instance="b"}', values: 0x6}
      - {series: 'placerd_peers{instance="c"}', values: 2 0x5}
      - {series: 'placerd_broker_connected{instance="a"}', values: 1x6}
      - {series: 'placerd_broker_connected{instance="c"}', values: 1 0x5}
    alert_rule_test:
      - alertname: PlacerdPeerLost
        eval_time: 4m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "a has lost a peer, and has 1 left."}
      - {alertname: PlacerdPeerLost, eval_time: 6m, exp_alerts: []}
      - alertname: PlacerdBrokerLost
        eval_time: 4m
        exp_alerts:
          - exp_labels: {instance: c, severity: warning}
            exp_annotations: {summary: c cannot reach the MQTT broker.}

  - name: a target missed half the time, but not now and then
    interval: 1m
    input_series:
      - {series: 'placerd_target_missed_seconds_total{instance="a"}', values: 0+30x15}
      - {series: 'placerd_target_missed_seconds_total{instance="b"}', values: 0+3x15}
    alert_rule_test:
      - alertname: PlacerdTargetMissed
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "a misses its target 50% of the time. `placerd status` says why."}

  - name: a stalled loop, but not a slow period
    interval: 1m
    input_series:
      - {series: 'placerd_tick_age_seconds{instance="a",loop="agent"}', values: 1 61}
      - {series: 'placerd_tick_age_seconds{instance="b",loop="agent"}', values: 10 10}
    alert_rule_test:
      - alertname: PlacerdLoopStalled
        eval_time: 1m
        exp_alerts:
          - exp_labels: {instance: a, loop: agent, severity: critical}
            exp_annotations: {summary: The agent loop of a has stalled.}

  - name: a worker that keeps dying, but not one that died once
    interval: 1m
    input_series:
      - {series: 'placerd_worker_restarts_total{instance="a"}', values: 0+1x10}
      - {series: 'placerd_worker_restarts_total{instance="b"}', values: 0 1x9}
    alert_rule_test:
      - alertname: PlacerdWorkerCrashing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "The worker of a keeps dying. See `journalctl -u placerd` there."}

  - name: not ready, but not while it starts, nor twice for one source
    interval: 1m
    input_series:
      - {series: 'placerd_ready{instance="a"}', values: 1 0x6}
      - {series: 'placerd_source_up{instance="a",source="door"}', values: 0x7}
      - {series: 'placerd_source_stopped{instance="a",source="door"}', values: 1x7}
      - {series: 'placerd_ready{instance="b"}', values: 0 0 1x5}
      - {series: 'placerd_ready{instance="c"}', values: 0x7}
      - {series: 'placerd_source_up{instance="c",source="door"}', values: 0x7}
    alert_rule_test:
      - alertname: PlacerdNotReady
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: "a gives no good results. `placerd status` says why."}

  - name: one of several models is named, but a node's only model is not
    interval: 1m
    input_series:
      - {series: 'placerd_ready{instance="a"}', values: 0x7}
      - {series: 'placerd_model_up{instance="a",model="birds"}', values: 0x7}
      - {series: 'placerd_model_up{instance="a",model="people"}', values: 1x7}
      - {series: 'placerd_ready{instance="b"}', values: 0x7}
      - {series: 'placerd_model_up{instance="b",model="default"}', values: 0x7}
    alert_rule_test:
      - alertname: PlacerdModelDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: a, model: birds, severity: critical}
            exp_annotations:
              summary: "The model birds of a gives no good results. `placerd status` says why."
      - alertname: PlacerdNotReady
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: b, severity: critical}
            exp_annotations: {summary: "b gives no good results. `placerd status` says why."}

  - name: a refused swap, but not one that was mended at once
    interval: 1m
    input_series:
      - {series: 'placerd_model_swap_refused{instance="a",model="birds"}', values: 0 1x4}
      - {series: 'placerd_model_swap_refused{instance="b",model="birds"}', values: 0 0 0 1 0}
    alert_rule_test:
      - alertname: PlacerdSwapRefused
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, model: birds, severity: warning}
            exp_annotations:
              summary: "The new file of the model birds of a was refused. `placerd status` says why."

  - name: a source that is down, even if it comes up for a moment, but not one that was stopped
    interval: 15s
    input_series:
      - {series: 'placerd_source_up{instance="a",source="door"}', values: 0x10 1 0x10}
      - {series: 'placerd_source_up{instance="b",source="door"}', values: 1x10 0 0 1x10}
      - {series: 'placerd_source_up{instance="b",source="yard"}', values: 0x21}
      - {series: 'placerd_source_stopped{instance="b",source="yard"}', values: 1x21}
    alert_rule_test:
      - alertname: PlacerdSourceDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {instance: a, source: door, severity: critical}
            exp_annotations:
              summary: "The source door of a gives no good results. `placerd status` says why."

  - name: lost results, but not dropped frames
    interval: 1m
    input_series:
      - {series: 'placerd_source_frames_total{instance="a",source="door",outcome="lost"}', values: 0 0 3x3}
      - {series: 'placerd_source_frames_total{instance="b",source="door",outcome="lost"}', values: 5x5}
      - {series: 'placerd_source_frames_total{instance="b",source="door",outcome="dropped"}', values: 0+9x5}
    alert_rule_test:
      - alertname: PlacerdResultsLost
        eval_time: 4m
        exp_alerts:
          - exp_labels: {instance: a, source: door, outcome: lost, severity: warning}
            exp_annotations: {summary: Results of the source door of a did not reach the broker.}

  - name: a stopped fan, but not one at rest
    interval: 1m
    input_series:
      - {series: 'placerd_fan_stopped{instance="a",fan="fan1"}', values: 0 1 1 1}
      - {series: 'placerd_fan_stopped{instance="b",fan="fan1"}', values: 0x3}
      - {series: 'placerd_fan_speed_rpm{instance="b",fan="fan1"}', values: 0x3}
    alert_rule_test:
      - alertname: PlacerdFanStopped
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, fan: fan1, severity: warning}
            exp_annotations: {summary: The fan of a does not turn. Check or replace it.}
