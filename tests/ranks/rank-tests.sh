#!/bin/sh
# Starts one rank of rank-tests. NCCL refuses two ranks on one GPU, unless it takes them for two
# machines. So with too few GPUs the ranks pose as such, and talk through loopback.
count_gpus() {
  if [ -n "${CUDA_VISIBLE_DEVICES:-}" ]; then echo "$CUDA_VISIBLE_DEVICES" | tr , '\n'; else nvidia-smi -L; fi |
    wc -l
}
if [ "${TEST_DEVICE:-}" = gpu ] && [ "$(count_gpus 2>/dev/null)" -lt "$WORLD_SIZE" ]; then
  export NCCL_HOSTID="rank-$RANK" NCCL_NET=Socket NCCL_SOCKET_IFNAME=lo
  export NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1
fi
# Under tcp they pose as machines of one and two ranks.
[ "${MUSTER_BACKEND:-}" != tcp ] || export GROUP_RANK=$(((RANK + 1) / 2))
exec "${0%.sh}" "$@"
