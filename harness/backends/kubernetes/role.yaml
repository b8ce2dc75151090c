# All that `vllm-harness --runtime kubernetes` needs, in one namespace:
#   kubectl apply --namespace NAMESPACE --filename role.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: vllm-harness
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, list, watch, patch, delete]  # patch keeps moving the deadline
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, patch]  # patch changes the image, for a reference or a comparison
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [create, get]  # get is the WebSocket's handshake
  - apiGroups: [""]
    resources: [events]
    verbs: [list]  # why a pod was refused, or does not start
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: vllm-harness
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: vllm-harness
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: vllm-harness}
subjects:
  - {kind: ServiceAccount, name: vllm-harness}
