# In a namespace with the label dev.stockade.minimum-tier, every pod needs a confining class.
# Any value but "standard" means "untrusted", so a mistyped label admits less, not more.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: stockade-minimum-tier
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      # A pod's class can't be changed later.
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
  variables:
    - name: classes
      expression: >-
        (namespaceObject.metadata.labels['dev.stockade.minimum-tier'] == 'standard'
        ? ['stockade-standard'] : []) + ['stockade-untrusted', 'stockade-microvm']
  validations:
    - expression: >-
        has(object.spec.runtimeClassName) && object.spec.runtimeClassName in variables.classes
      messageExpression: >-
        'refused: this namespace runs only confined pods. Set runtimeClassName to one of: '
        + variables.classes.join(', ')
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: stockade-minimum-tier
spec:
  policyName: stockade-minimum-tier
  validationActions: [Deny]
  matchResources:
    namespaceSelector:
      matchExpressions:
        - key: dev.stockade.minimum-tier
          operator: Exists
