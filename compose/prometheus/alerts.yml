groups:
  - name: training
    rules:
      - alert: NodeNeedsRestartNow
        expr: laggard_node_blamed{action="restart_now"} > 0
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.node }} slows or hangs {{ $labels.job_name }} ({{ $labels.kind }}, {{ $labels.cause }})"
          description: "Run `laggard findings --node {{ $labels.node }}`."
      - alert: NodeNeedsReplacingAtCheckpoint
        expr: laggard_node_blamed{action="at_checkpoint"} > 0
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.node }} slows {{ $labels.job_name }} ({{ $labels.kind }}, {{ $labels.cause }})"
          description: "Run `laggard findings --node {{ $labels.node }}`."
      - alert: JobHung
        expr: laggard_jobs{verdict="hung"} > 0
        labels: {severity: page}
        annotations:
          summary: "{{ $value }} jobs hang"
          description: "Run `laggard findings --open`."

  - name: laggard
    rules:
      - alert: LaggardDown
        expr: up{job="laggard"} == 0
        for: 2m
        labels: {severity: ticket}
        annotations: {summary: "The Laggard server does not answer"}
      - alert: LaggardCannotReachTelemetry
        expr: laggard_feed_up == 0
        for: 2m
        labels: {severity: ticket}
        annotations: {summary: "Kafka, or the followed folder, does not answer"}
      - alert: LaggardFallsBehind
        expr: laggard_caught_up == 0 and laggard_feed_up == 1
        for: 5m
        labels: {severity: ticket}
        annotations: {summary: "Verdicts are late; add a worker"}
      - alert: LaggardCannotSendAlerts
        expr: laggard_alerts_undelivered > 0
        for: 5m
        labels: {severity: ticket}
        annotations: {summary: "A destination of [[alerts]] accepts no messages; see the server's log"}
      - alert: TelemetryStale
        expr: laggard_data_age_seconds > 300
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.job_name }} has sent nothing for {{ $value | humanizeDuration }}"}
      - alert: TelemetryUnusable
        expr: >-
          increase(laggard_dead_letters_total[15m]) > 0
          or rate(laggard_rejected_rows_total[15m]) + rate(laggard_late_rows_total[15m])
          > 0.01 * rate(laggard_rows_total[15m])
        labels: {severity: ticket}
        annotations: {summary: "Some telemetry is unreadable or late; run `laggard doctor`"}
