# Workers as pods. It needs the dask-kubernetes package and its operator, and data at a URL such as s3://.
type: dask_kubernetes.operator:KubeCluster
workers: 4
tls: false       # this class has no TLS of its own, so the cluster's network must be closed
options:
  name: tnd
  image: your-image-with-tnd
