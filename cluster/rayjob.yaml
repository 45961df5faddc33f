# The dataset job, on a cluster that lasts as long as the job. A retry carries on from the
# finished shards. The claim raytok-data must be ReadWriteMany, since every pod mounts it.
# Keep quotes out of the entrypoint: up to Ray 2.55, `ray job submit` drops them.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raytok-encode
spec:
  entrypoint: >-
    raytok encode /data/corpus --tokenizer openai-community/gpt2 --output /data/tokens
    --format megatron --add-eos --address auto
  runtimeEnvYAML: |
    env_vars:
      RAYTOK_SPARE_CPU_SHARE: "0"
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: head
              image: raytok:latest
              imagePullPolicy: IfNotPresent
              resources:
                limits: {cpu: 2, memory: 8Gi}
              volumeMounts:
                - {name: data, mountPath: /data}
          securityContext: {fsGroup: 1000}
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: raytok-data}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: raytok:latest
                imagePullPolicy: IfNotPresent
                resources:
                  limits: {cpu: 16, memory: 32Gi}
                volumeMounts:
                  - {name: data, mountPath: /data}
            securityContext: {fsGroup: 1000}
            volumes:
              - name: data
                persistentVolumeClaim: {claimName: raytok-data}
