#!/bin/bash
# Trains with a daemon on each of the first SERVERS nodes, and a worker in every task:
#
#     sbatch train.sbatch PROGRAM [ARGUMENT]...
#     SERVERS=0 sbatch --nodes 8 train.sbatch python train.py      # allreduce mode
#     DATA_DIR=state sbatch train.sbatch python train.py           # with checkpoints
#     ETCD=http://etcd1:2379 SERVERS=2 sbatch train.sbatch python train.py     # with replicas
#
# With the same DATA_DIR, SERVERS and job name, a later or requeued job resumes, on any nodes.
# With ETCD too, it takes the same nodes and PORT, since the job's map holds the daemons' addresses.
# Submit it from a directory that all nodes share: the job's key lies there while it runs.
#SBATCH --job-name=gradkv
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=1:00:00
set -euo pipefail

servers=${SERVERS:-1}
port=${PORT:-$((10000 + SLURM_JOB_ID % 10000))} # so that jobs can share a node
daemons=
peer_key=
stopping_s=10
GRADKV_KEY_FILE=$(mktemp "$PWD/.gradkv-key.XXXXXX")
export GRADKV_KEY_FILE

finish() {
    rm -f "$GRADKV_KEY_FILE" ${peer_key:+"$peer_key" "$peer_key.all"}
    if [[ -n $daemons ]]; then # let them stop by themselves, or Slurm reports them as killed
        scancel --signal=TERM "$SLURM_JOB_ID" || true
        timeout "$stopping_s" tail --pid="$daemons" --follow /dev/null || true
    fi
}
trap finish EXIT
gradkv keygen >"$GRADKV_KEY_FILE"

if [[ -n ${DATA_DIR:-} ]]; then
    export DATA_DIR GRADKV_JOB=${GRADKV_JOB:-$SLURM_JOB_NAME} # checkpoints need a named job
    ((servers > 0)) || export GRADKV_DATA_DIR=$DATA_DIR
    stopping_s=600 # for the daemons to save it
fi

# Only the daemons get an admin's key. One that dies does not end the others.
join_cluster() {
    local cluster=slurm-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}
    [[ -z ${DATA_DIR:-} ]] || cluster=slurm-$USER-$SLURM_JOB_NAME
    peer_key=$(mktemp "$PWD/.gradkv-peer-key.XXXXXX")
    gradkv keygen peers --role admin >"$peer_key"
    (umask 077 && cat "$GRADKV_KEY_FILE" "$peer_key" >"$peer_key.all")
    flags=(--keys "$peer_key.all" --peer-key "$peer_key" --peers "$GRADKV_SERVERS")
    flags+=(--etcd "$ETCD" --cluster "$cluster")
    steps+=(--no-kill --kill-on-bad-exit=0 --wait=0)
    export GRADKV_JOB=${GRADKV_JOB:-$SLURM_JOB_NAME} GRADKV_REPLICAS=${GRADKV_REPLICAS:-2}
}

# Workers wait for their servers, so the order of starting does not matter.
if ((servers > 0)); then
    mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
    nodes=("${nodes[@]:0:servers}")
    GRADKV_SERVERS=$(IFS=, && echo "${nodes[*]/%/:$port}")
    export GRADKV_SERVERS
    steps=(--overlap)
    flags=(--keys "$GRADKV_KEY_FILE")
    [[ -z ${ETCD:-} ]] || join_cluster
    # shellcheck disable=SC2016 # each task expands these for itself
    PORT=$port srun "${steps[@]}" --nodes="${#nodes[@]}" --ntasks="${#nodes[@]}" --ntasks-per-node=1 \
        --nodelist="$(IFS=, && echo "${nodes[*]}")" \
        sh -c 'exec gradkvd "$@" ${DATA_DIR:+--data-dir "$DATA_DIR/server-$SLURM_PROCID"} \
            ${ETCD:+--advertise "$SLURMD_NODENAME:$PORT"}' sh \
        --listen "0.0.0.0:$port" "${flags[@]}" &
    daemons=$!
fi

# Each worker takes its rank and the size from srun.
srun --overlap --kill-on-bad-exit "$@"
