apiVersion: v2
name: holdfast
description: A kube-proxy replacement in eBPF that keeps Services working without the control plane
type: application
version: 0.1.0
appVersion: 0.1.0
keywords:
  - networking
  - kube-proxy
  - ebpf
