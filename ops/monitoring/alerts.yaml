# A deployment is a Prometheus job. Other servers have vllm: series too, so those are picked by
# the job's name: tailrace in compose, and NAMESPACE/tailrace in Kubernetes.
groups:
  - name: tailrace
    rules:
      - alert: TailraceNoEngine
        expr: count by (job) (tailrace:tasks) unless count by (job) (vllm:num_requests_running) or absent(tailrace:tasks)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No engine reports metrics, so requests get 503.
      - alert: TailraceKafkaTrouble
        expr: tailrace:kafka_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A service cannot use Kafka. Its log and /health name the cause.
      - alert: TailraceKafkaLoss
        expr: increase(tailrace:kafka_losses_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: A topic was deleted, or lost unread records. The service's log names it.
      - alert: TailraceErrors
        expr: sum by (job) (rate(tailrace:calls_total{status=~"5.."}[5m])) / sum by (job) (rate(tailrace:calls_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: More than 2% of calls fail on the server's side.
      - alert: TailraceNoProgress
        expr: vllm:num_requests_running{job=~"(.+/)?tailrace"} > 0 and rate(vllm:generation_tokens_total{job=~"(.+/)?tailrace"}[3m]) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: An engine has requests and makes no tokens.
      - alert: TailraceSlowQueue
        expr: histogram_quantile(0.95, sum by (job, le, model_name) (rate(vllm:time_to_first_token_seconds_bucket{job=~"(.+/)?tailrace"}[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: First tokens are slow. Add engines, unless only Kafka jobs are waiting.
      - alert: TailracePreemptions
        expr: rate(vllm:num_preemptions_total{job=~"(.+/)?tailrace"}[5m]) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The KV cache is too small for the load, so requests are preempted and recomputed.
      - alert: TailraceCoreRestarts
        expr: increase(tailrace:core_restarts_total[15m]) > 1
        labels: {severity: warning}
        annotations:
          summary: An engine's core process keeps dying. See the engine's log.
      - alert: TailraceDeadLetters
        expr: increase(tailrace:dead_letters_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Records could not be served. Their `reason` header says why.
      - alert: TailracePipelineWaits
        expr: tailrace:pipeline_waiting == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A pipeline waits for an engine, the Schema Registry or a topic. See the gateway's log.
      - alert: TailraceReplyPoolFull
        expr: tailrace:reply_topics > 0 and tailrace:reply_topics_leased >= tailrace:reply_topics
        for: 15m
        labels: {severity: info}
        annotations:
          summary: Every pooled reply topic is in use, so further calls use the shared one. See --max-reply-topics.
