# Makes the daemons of servers.yaml a cluster, for jobs with replicas or spare slots. Set the URLs of
# an etcd that is not Kubernetes's own. The daemons need an admin's key, which workers do not get:
#
#     gradkv keygen peers --role admin >peer.key
#     kubectl get secret gradkv -o jsonpath='{.data.keys}' | base64 -d | cat - peer.key >keys
#     kubectl create secret generic gradkv-cluster --from-file=keys --from-file=peer.key
#     kubectl patch statefulset gradkv --patch-file cluster-patch.yaml
#     kubectl delete pods -l app.kubernetes.io/name=gradkvd
spec:
  template:
    spec:
      affinity: # a slot's two copies must not share a node
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: gradkvd
      containers:
        - name: gradkvd
          env:
            - name: POD
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          args:
            - --listen=0.0.0.0:7411
            - --keys=/run/secrets/gradkv/keys
            - --data-dir=/var/lib/gradkv
            - --metrics=0.0.0.0:7412
            - --public-metrics
            - --etcd=http://etcd:2379
            - --advertise=$(POD).gradkv:7411
            # With room to scale the StatefulSet to four.
            - --peers=gradkv-0.gradkv,gradkv-1.gradkv,gradkv-2.gradkv,gradkv-3.gradkv
            - --peer-key=/run/secrets/gradkv/peer.key
      volumes:
        - name: keys
          secret: {secretName: gradkv-cluster, defaultMode: 0440}
