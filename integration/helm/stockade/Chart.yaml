apiVersion: v2
name: stockade
description: Installs Stockade on each node, and labels the nodes that enforce each RuntimeClass
version: 0.2.0
kubeVersion: ">=1.30.0-0"
