# The same alert as `overloop alert`, over every machine that exports `overloop stats --prometheus`.
groups:
  - name: overloop
    rules:
      - alert: AgentsAreLooping
        expr: |
          sum(increase(overloop_runs_looped_total[30m])) / sum(increase(overloop_runs_total[30m])) > 0.01
          and sum(increase(overloop_runs_total[30m])) >= 20
        annotations:
          summary: "{{ $value | humanizePercentage }} of runs hit the loop guard in 30 minutes"
