#!/usr/bin/env bash
# Every figure that needs a GPU, most valuable first.
#   [STEPS="tests bfau"] [JOB_COUNT=4] scripts/measure_on_gpu.sh [DATA] [a checkout of the RENet authors' code]
# A step named benchmark* has the GPU to itself. Up to JOB_COUNT others run at once, so that one computes while another
# compiles. Each step writes runs/gpu/STEP.log, and runs/gpu/report.txt is rewritten as each one finishes.
# After an interruption, run it again: training resumes, and finished runs are skipped.
set -uo pipefail
data=${1:-cifar_fs}
renet_code=${2:-}
root=$(cd "$(dirname "$0")/.." && pwd)
output_directory=runs/gpu
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 XLA_PYTHON_CLIENT_PREALLOCATE=false

run_fsljax() { python -m fsljax.main "$@"; }
run_training() { run_fsljax train --data="$data" --workdir="$output_directory/$1" "${@:2}"; }
run_benchmark() { python "$root/scripts/benchmark.py" --renet-code="$renet_code" "$@"; }

run_step() {
    case $1 in
        benchmark) run_benchmark step ;;
        tests) python -m pytest -rs --numprocesses=6 "$root/tests/test_accelerator.py" ;;
        bfau) run_training bfau_cifarfs --config=bfau_cifarfs ;;
        control)
            run_training control --config=bfau_cifarfs --config.model.head=linear --config.bfau.{fa,kd,ssl}=0 \
                --config.bfau.ce_on_views=False --config.paper=III/ce
            ;;
        best)
            run_training best_cifarfs --config=best_cifarfs &&
                run_fsljax evaluate --model="$output_directory/best_cifarfs" --classifier=tuned,pt_map_balanced
            ;;
        renet) run_training renet_cifarfs --config=renet_cifarfs ;;
        caa) run_training renet_caa_cifarfs --config=renet_caa_cifarfs ;;
        benchmark_rest) run_benchmark bfau renet evaluation embedding streaming predict startup protonet maml ;;
        *) echo "Unknown step '$1' in STEPS." && false ;;
    esac
}

run_and_record_step() {
    local start=$SECONDS status=finished
    run_step "$1" > "$output_directory/$1.log" 2>&1 || status=FAILED
    echo "$1 $status after $((SECONDS - start)) s" | tee -a "$output_directory/status.txt"
    if compgen -G "$output_directory/*/results.json" > /dev/null; then
        run_fsljax report "$output_directory" > "$output_directory/report.$1" &&
            mv "$output_directory/report.$1" "$output_directory/report.txt"
    fi
}

mkdir -p "$output_directory"
: > "$output_directory/status.txt"
for step in ${STEPS:-benchmark tests bfau control best renet caa benchmark_rest}; do
    if [[ $step == benchmark* ]]; then
        wait
        run_and_record_step "$step"
    else
        while (($(jobs -rp | wc -l) >= ${JOB_COUNT:-4})); do wait -n; done
        run_and_record_step "$step" &
    fi
done
wait
! grep -q FAILED "$output_directory/status.txt"
