# A class for each tier, and one for the microVM. A pod is scheduled only on nodes that carry its
# class's label. The native tiers keep no process beside a pod, so they have no overhead.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: stockade-trusted
handler: stockade-trusted
scheduling:
  nodeSelector:
    dev.stockade.trusted: "true"
---
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: stockade-standard
handler: stockade-standard
scheduling:
  nodeSelector:
    dev.stockade.standard: "true"
---
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: stockade-untrusted
handler: stockade-untrusted
overhead:
  podFixed:
    memory: 48Mi
    cpu: 40m
scheduling:
  nodeSelector:
    dev.stockade.untrusted: "true"
---
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: stockade-microvm
handler: stockade-microvm
overhead:
  podFixed:
    memory: 320Mi
    cpu: 15m
scheduling:
  nodeSelector:
    dev.stockade.microvm: "true"
