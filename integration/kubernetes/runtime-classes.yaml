# A class for each tier, and one for the microVM. A pod is scheduled only on nodes that carry its
# class's label.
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
scheduling:
  nodeSelector:
    dev.stockade.untrusted: "true"
---
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: stockade-microvm
handler: stockade-microvm
scheduling:
  nodeSelector:
    dev.stockade.microvm: "true"
