# A plain Prometheus rule file. It expects the agents to be scraped as the job `holdfast`.
groups:
  - name: holdfast
    rules:
      - alert: HoldfastAgentDown
        expr: up{job="holdfast"} == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The agent on {{ $labels.instance }} does not answer."
          description: >-
            Its Services stay as they were, but new pods on that node have none and dead backends
            are not evicted.

      - alert: HoldfastNotReady
        expr: holdfast_ready == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The agent on {{ $labels.instance }} is not ready."
          description: >-
            `lb-agent status` on that node says why.

      - alert: HoldfastSourceStale
        expr: holdfast_source_staleness_seconds > 300
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has lost the apiserver."
          description: >-
            It serves the Services that it last saw and still evicts dead backends, but learns of no
            changes.

      - alert: HoldfastSourceDeaf
        expr: holdfast_source_staleness_seconds > 60 and holdfast_source_connected == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} reaches an apiserver, but hears of no changes."
          description: >-
            One of its watches is refused or frozen. `lb-agent status` on that node says why.

      - alert: HoldfastFailingOpen
        expr: holdfast_fail_open_frontends > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Every backend of a Service looks dead from {{ $labels.instance }}."
          description: >-
            All of them stay in use. `lb-agent backends` on that node names them.

      - alert: HoldfastNodeSilent
        expr: holdfast_silent_nodes > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot reach a node that still has endpoints."
          description: >-
            `lb-agent backends` on that node names the backends there.

      - alert: HoldfastMapFilling
        expr: holdfast_map_entries / holdfast_map_capacity > 0.9
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.map }} on {{ $labels.instance }} is over 90% full."
          description: >-
            Raise its HOLDFAST_MAX_* variable. `lb-agent run --help` lists them.

      - alert: HoldfastServicesDoNotFit
        expr: holdfast_overflowing_frontends > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Some Services do not fit the maps on {{ $labels.instance }}."
          description: >-
            `lb-agent status` on that node names them and the setting to raise.

      - alert: HoldfastAttachFailed
        expr: holdfast_tc_interfaces{mode="failed"} > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "An interface on {{ $labels.instance }} has no Services."
          description: >-
            `lb-agent status` on that node names it and says why.

      - alert: HoldfastPortsExhausted
        expr: rate(holdfast_drops_total{reason="ports_exhausted"}[5m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} drops new flows for want of source ports."
          description: >-
            Add backends to the busy Service, or give it externalTrafficPolicy Local.

      - alert: HoldfastUnsupportedPorts
        expr: max(holdfast_unsupported_ports) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Some Service ports use a protocol that Holdfast does not serve."
          description: >-
            `lb-agent status` on any node names them.

      - alert: HoldfastAddressHeldTwice
        expr: count by (address) (holdfast_address_held) > 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "Several nodes answer for {{ $labels.address }}."
          description: >-
            They cannot hear each other: the segment is split, or they are on different segments.
            `holdfast_address_held` names them.

      - alert: HoldfastAddressContested
        expr: >-
          holdfast_contested_addresses > 0
          or sum without (state) (holdfast_announced_addresses{state="foreign"}) > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} hears another host answer for a load-balancer address."
          description: >-
            `lb-agent status` on that node names the address and the host.

      - alert: HoldfastAddressTakenOver
        expr: increase(holdfast_takeovers_total{reason="silence"}[5m]) > 0
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.instance }} has taken over from a node that stopped answering."
          description: >-
            `lb-agent status` on that node lists the addresses and who held them.

      - alert: HoldfastAgentMissing
        expr: kube_daemonset_status_number_unavailable{daemonset=~".*holdfast.*"} > 0
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: "Some nodes have no running agent."
          description: >-
            An agent that has no pod is not scraped. `kubectl describe daemonset` says why it has none.

      - alert: HoldfastNodeDisagrees
        expr: >-
          holdfast_backends{state="evicted"} > 0
          and on () count(holdfast_backends{state="evicted"} > 0) * 3 <= count(holdfast_backends{state="evicted"})
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} evicts backends while most nodes evict none."
          description: >-
            The fault may be in its own network. `lb-agent backends` on that node names them.

      - alert: HoldfastBackendsFlapping
        expr: changes(holdfast_restorations_total[30m]) >= 6
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps evicting backends and taking them back."
          description: >-
            The agent's log names each backend with the evidence.

      - alert: HoldfastConnectionsReset
        expr: increase(holdfast_resets_total[5m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has reset connections to a dead backend."
          description: >-
            `lb-agent backends` on that node names the backend.

      - alert: HoldfastFlowTablePressure
        expr: >-
          rate(holdfast_flow_table_full_total[5m]) > 0
          or rate(holdfast_waiting_flows_evicted_total[5m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} is short of room for flows."
          description: >-
            `lb-agent status` on that node names the setting to raise.
