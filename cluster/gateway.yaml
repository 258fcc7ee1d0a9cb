# Any dask cluster class can be named as module:Class; `options` are its arguments.
# This one needs the dask-gateway package, and takes its address and login from your dask configuration.
type: dask_gateway:GatewayCluster
adapt: {minimum: 2, maximum: 20}
