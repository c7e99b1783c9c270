# In a namespace with the label dev.stockade.minimum-tier, every pod needs a confining class.
# Any value but "standard" means "untrusted", so a mistyped label admits less, not more.
# A namespace with the annotation dev.stockade.classes admits only the classes that it lists.
# Any other admits no class that relaxes its tier, and no class of Stockade's that this file does not know.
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
    # `stockade setup kubernetes` fills these three from the policy's profiles.
    - {name: standard, expression: "['stockade-standard']"}
    - {name: untrusted, expression: "['stockade-untrusted', 'stockade-microvm']"}
    - {name: relaxed, expression: "['']"}
    - name: class
      expression: "has(object.spec.runtimeClassName) ? object.spec.runtimeClassName : '(none)'"
    - name: hasTier
      expression: >-
        has(namespaceObject.metadata.labels) && 'dev.stockade.minimum-tier' in namespaceObject.metadata.labels
    - name: hasList
      expression: >-
        has(namespaceObject.metadata.annotations) && 'dev.stockade.classes' in namespaceObject.metadata.annotations
    - name: classes
      expression: >-
        namespaceObject.metadata.labels['dev.stockade.minimum-tier'] == 'standard'
        ? variables.standard + variables.untrusted : variables.untrusted
  validations:
    - expression: "!variables.hasTier || variables.class in variables.classes"
      messageExpression: >-
        'refused: this namespace runs only confined pods. Set runtimeClassName to one of: '
        + variables.classes.join(', ')
      reason: Forbidden
    - expression: >-
        !variables.hasList || namespaceObject.metadata.annotations['dev.stockade.classes']
        .split(',').exists(it, it.trim() == variables.class)
      messageExpression: >-
        'refused: this namespace admits only these values of runtimeClassName: '
        + namespaceObject.metadata.annotations['dev.stockade.classes']
      reason: Forbidden
    - expression: "variables.hasList || !(variables.class in variables.relaxed)"
      messageExpression: >-
        'refused: ' + variables.class + ' relaxes its tier, so it is admitted only in a namespace '
        + 'that lists it in the annotation dev.stockade.classes'
      reason: Forbidden
    # The nodes may have a policy with other profiles than the one that this was made from.
    - expression: >-
        variables.hasList || !variables.class.startsWith('stockade-')
        || variables.class in ['stockade-trusted'] + variables.standard + variables.untrusted
      messageExpression: >-
        'refused: ' + variables.class + ' may relax its tier, since the policy that stockade setup kubernetes read '
        + 'has no such profile. Run that with the policy of the nodes, or list the class in the annotation '
        + 'dev.stockade.classes of the namespace'
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: stockade-minimum-tier
spec:
  policyName: stockade-minimum-tier
  validationActions: [Deny]
