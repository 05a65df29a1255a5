# For `promtool test rules`. Process 1 has no limit, 2 is near its limit, 3 waits and 4 is stopped.
# 5 is mostly off the card, 6 waits for its turn, 7 for an outsider, and 8 has overflowed.
rule_files: [../../deploy/alerts.yml]
evaluation_interval: 1m
tests:
  - name: the exporter stops after 20 minutes and leaves its file
    interval: 1m
    input_series:
      - {series: 'devpool_export_timestamp_seconds{instance="a"}', values: 0+60x20 1200x20}
      - {series: 'devpool_live_bytes{instance="a",pid="1"}', values: 99x40}
      - {series: 'devpool_limit_bytes{instance="a",pid="1"}', values: 0x40}
      - {series: 'devpool_live_bytes{instance="a",pid="2"}', values: 99x40}
      - {series: 'devpool_limit_bytes{instance="a",pid="2"}', values: 100x40}
      - {series: 'devpool_waiting{instance="a",pid="3"}', values: 1x40}
      - {series: 'devpool_responsive{instance="a",pid="4"}', values: 0x40}
      - {series: 'devpool_live_bytes{instance="a",pid="5"}', values: 200x40}
      - {series: 'devpool_asleep_bytes{instance="a",pid="5"}', values: 100x40}
      - {series: 'devpool_host_bytes{instance="a",pid="5"}', values: 50x40}
      - {series: 'devpool_limit_bytes{instance="a",pid="5"}', values: 100x40}
      - {series: 'devpool_overflow_bytes{instance="a",pid="5"}', values: 0x40}
      - {series: 'devpool_swap_waiting{instance="a",pid="6",cause="turn"}', values: 1x40}
      - {series: 'devpool_swap_waiting{instance="a",pid="7",cause="outsider"}', values: 1x40}
      - {series: 'devpool_overflow_bytes{instance="a",pid="8"}', values: 9x40}
      - {series: 'devpool_last_out_of_memory_timestamp_seconds{instance="a"}', values: _x15 900x25}
    promql_expr_test:
      - expr: count by (alertname, pid) (ALERTS{alertstate="firing"})
        eval_time: 19m
        exp_samples:
          - {labels: '{alertname="DevpoolNearLimit",pid="2"}', value: 1}
          - {labels: '{alertname="DevpoolWaitingForMemory",pid="3"}', value: 1}
          - {labels: '{alertname="DevpoolProcessStopped",pid="4"}', value: 1}
          - {labels: '{alertname="DevpoolSwapBlocked",pid="7"}', value: 1}
          - {labels: '{alertname="DevpoolLastingOverflow",pid="8"}', value: 1}
          - {labels: '{alertname="DevpoolOutOfMemory"}', value: 1}
      - expr: count by (alertname) (ALERTS)
        eval_time: 26m
        exp_samples:
          - {labels: '{alertname="DevpoolExporterStopped"}', value: 1}
  - name: the exporter stops after 5 minutes and its file is removed
    interval: 1m
    input_series:
      - {series: 'devpool_export_timestamp_seconds{instance="a"}', values: 0+60x5 stale}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="DevpoolExporterStopped"}', value: 1}
