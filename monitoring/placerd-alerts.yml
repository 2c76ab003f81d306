groups:
  - name: placerd
    rules:
      - alert: PlacerdDown
        expr: up{job="placerd"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. See `journalctl -u placerd` there."

      # The guard may overshoot by 2 °C, and takes no work when even the lowest clock is too hot.
      - alert: PlacerdHot
        expr: >-
          placerd_temperature_celsius > placerd_temperature_limit_celsius + 2
          or (placerd_temperature_celsius and placerd_shedding == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} stays at {{ $value | printf \"%.0f\" }} °C. Check its cooling."

      - alert: PlacerdFanStopped
        expr: placerd_fan_stopped == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The fan of {{ $labels.instance }} does not turn. Check or replace it."

      # A weak supply sags for a second at a time, so one sighting is enough.
      - alert: PlacerdUnderVoltage
        expr: max_over_time(placerd_throttled{reason="under_voltage"}[10m]) == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} lacks power. Check its supply and cable."

      # It ends by itself after 6 hours, so that a node which was retired is forgotten. A node that
      # has lost the broker hears no peers, and has the next alert instead.
      - alert: PlacerdPeerLost
        expr: >-
          placerd_peers < max_over_time(placerd_peers[6h])
          unless placerd_broker_connected == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has lost a peer, and has {{ $value }} left."

      - alert: PlacerdBrokerLost
        expr: placerd_broker_connected == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach the MQTT broker."

      - alert: PlacerdTargetMissed
        expr: rate(placerd_target_missed_seconds_total[5m]) > 0.2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} misses its target {{ $value | humanizePercentage }} of the time. `placerd status` says why."

      # Twice the longest period that the config allows.
      - alert: PlacerdLoopStalled
        expr: placerd_tick_age_seconds > 20
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.loop }} loop of {{ $labels.instance }} has stalled."

      - alert: PlacerdWorkerCrashing
        expr: increase(placerd_worker_restarts_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "The worker of {{ $labels.instance }} keeps dying. See `journalctl -u placerd` there."

      # A mean, so that trouble which clears for a moment now and then still counts. A source or
      # one of several models that is down has an alert below instead, which names it.
      - alert: PlacerdNotReady
        expr: >-
          avg_over_time(placerd_ready[2m]) < 0.5
          unless on (job, instance) (placerd_source_up == 0 unless placerd_source_stopped == 1)
          unless on (job, instance) (
            placerd_model_up == 0 and on (job, instance) count by (job, instance) (placerd_model_up) > 1
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} gives no good results. `placerd status` says why."

      - alert: PlacerdModelDown
        expr: >-
          avg_over_time(placerd_model_up[2m]) < 0.5
          and on (job, instance) count by (job, instance) (placerd_model_up) > 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The model {{ $labels.model }} of {{ $labels.instance }} gives no good results. `placerd status` says why."

      # The next restart would load the bad file, with nothing to fall back on.
      - alert: PlacerdSwapRefused
        expr: placerd_model_swap_refused == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The new file of the model {{ $labels.model }} of {{ $labels.instance }} was refused. `placerd status` says why."

      - alert: PlacerdSourceDown
        expr: avg_over_time(placerd_source_up[2m]) < 0.5 unless placerd_source_stopped == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The source {{ $labels.source }} of {{ $labels.instance }} gives no good results. `placerd status` says why."

      - alert: PlacerdResultsLost
        expr: increase(placerd_source_frames_total{outcome="lost"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Results of the source {{ $labels.source }} of {{ $labels.instance }} did not reach the broker."
