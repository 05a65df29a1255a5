# Alert rules for the metrics of devpool-exporter.service. List this file under `rule_files` in
# prometheus.yml. The rules about running processes ignore figures that are over two minutes old.
groups:
  - name: devpool
    rules:
      # By time, since increase() misses the refusals that a counter starts with.
      - alert: DevpoolOutOfMemory
        expr: time() - devpool_last_out_of_memory_timestamp_seconds < 600
        labels:
          severity: warning
        annotations:
          summary: >-
            A job of {{ $labels.user }} ran out of memory on {{ $labels.device }} of
            {{ $labels.instance }}
          description: Run `sudo devpool events --out-of-memory` there to see who held what.

      # Live memory, since a pool's cache fills any limit and is given back when it is needed.
      # What is off the card does not count; a process with an older devpool has no such series.
      - alert: DevpoolNearLimit
        expr: >-
          (devpool_live_bytes - devpool_asleep_bytes - devpool_host_bytes or devpool_live_bytes)
          / (devpool_limit_bytes > 0) > 0.95
          and on (instance) time() - devpool_export_timestamp_seconds < 120
        for: 5m
        labels:
          severity: info
        annotations:
          summary: >-
            {{ $labels.name }} ({{ $labels.user }}, process {{ $labels.pid }}) uses
            {{ $value | humanizePercentage }} of its limit on {{ $labels.device }} of
            {{ $labels.instance }}

      - alert: DevpoolWaitingForMemory
        expr: >-
          avg_over_time(devpool_waiting[2m]) > 0.5
          and on (instance) time() - devpool_export_timestamp_seconds < 120
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.name }} ({{ $labels.user }}, process {{ $labels.pid }}) on
            {{ $labels.instance }} is waiting for memory

      # Waiting for a turn is how --swap works. The other causes may never pass by themselves.
      - alert: DevpoolSwapBlocked
        expr: >-
          devpool_swap_waiting{cause!="turn"}
          and on (instance) time() - devpool_export_timestamp_seconds < 120
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.name }} ({{ $labels.user }}, process {{ $labels.pid }}) on
            {{ $labels.instance }} cannot get the card: {{ $labels.cause }}
          description: Run `sudo devpool top` there to see what it waits for.

      # Overflow is for a spike. Blocks that stay on the host slow the job for good.
      - alert: DevpoolLastingOverflow
        expr: >-
          devpool_overflow_bytes > 0
          and on (instance) time() - devpool_export_timestamp_seconds < 120
        for: 15m
        labels:
          severity: info
        annotations:
          summary: >-
            {{ $labels.name }} ({{ $labels.user }}, process {{ $labels.pid }}) on
            {{ $labels.instance }} runs with {{ $value | humanize1024 }}B in host memory

      - alert: DevpoolProcessStopped
        expr: >-
          devpool_responsive == 0
          and on (instance) time() - devpool_export_timestamp_seconds < 120
        for: 15m
        labels:
          severity: info
        annotations:
          summary: >-
            {{ $labels.name }} ({{ $labels.user }}, process {{ $labels.pid }}) on
            {{ $labels.instance }} does not answer, and keeps its memory

      # Whether the exporter left its file behind or removed it.
      - alert: DevpoolExporterStopped
        expr: time() - max_over_time(devpool_export_timestamp_seconds[1d]) > 120
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: devpool's metrics on {{ $labels.instance }} are {{ $value | humanizeDuration }} old
          description: Run `systemctl status devpool-exporter` there.
