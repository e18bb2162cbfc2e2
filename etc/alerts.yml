# Prometheus alert rules. They assume that the scrape job is called "hairproxy".
groups:
  - name: hairproxy
    rules:
      - alert: HairproxyDown
        expr: up{job="hairproxy"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer"

      - alert: HairproxyNoWorker
        # A pool that has scaled to zero, and has no work, is well.
        expr: hairproxy_workers_up == 0 unless hairproxy_workers + hairproxy_workers_wanted == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Upstream {{ $labels.upstream }} has no worker online"

      - alert: HairproxyWorkerOut
        expr: 0 < hairproxy_workers_up < hairproxy_workers
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Upstream {{ $labels.upstream }} has a worker out; the dashboard says why"

      - alert: HairproxyNeedsAnotherGpu
        expr: >
          histogram_quantile(0.9,
            sum by (upstream, le) (rate(hairproxy_queue_wait_seconds_bucket[10m]))) > 15
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "One request in ten waits over 15 s for upstream {{ $labels.upstream }}"

      # By outcome, not by status: numeric errors may be sent as 200.
      - alert: HairproxyFailingRequests
        expr: >
          sum(rate(hairproxy_requests_total{outcome=~"no_worker|queue_full|queue_timeout|retries_spent|upstream_timeout|upstream_error|worker_unavailable|reply_cut|circuit_open|storage_failed|overloaded|redis_down|keys_unavailable|internal_error"}[5m]))
          / sum(rate(hairproxy_requests_total{route!~"/healthz|/readyz|/metrics|/gateway-health"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail"

      - alert: HairproxyBreakerOpen
        expr: hairproxy_breaker_state{state="closed"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Breaker {{ $labels.breaker }} is not closed"

      - alert: HairproxyImageStoreDown
        expr: hairproxy_image_store_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Images cannot be stored, so their routes refuse requests"

      - alert: HairproxyDiskFilling
        expr: predict_linear(hairproxy_image_store_free_bytes[6h], 86400) < 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The image disk will be full within a day"

      - alert: HairproxyKeyRefreshFailing
        expr: increase(hairproxy_key_refreshes_total{result="failed"}[2m]) > 5
        labels: {severity: critical}
        annotations:
          summary: "The key set cannot be fetched; tokens will soon be refused"

      - alert: HairproxyWebhooksPilingUp
        expr: hairproxy_webhooks_pending > 100
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} webhooks are owed; the log names the receiver that fails"

      - alert: HairproxyWebhookGivenUp
        expr: increase(hairproxy_webhook_attempts_total{result="given_up"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A webhook was never delivered; the log names its request"

      - alert: HairproxyRedisDown
        expr: hairproxy_redis_up == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach Redis, so capped upstreams get no work"
