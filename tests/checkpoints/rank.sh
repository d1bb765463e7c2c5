# shellcheck shell=sh
# What every rank of these tests can do. Paths are below the checkpoint folder, `out`.
set -e
# A lone command is given none.
RANK=${RANK-0}

# put PATH TEXT
put() {
    mkdir -p "$(dirname "out/$1")"
    echo "$2" >"out/$1"
}

# fill PATH KIB [LETTER] writes a large file of one letter, in place.
fill() {
    mkdir -p "$(dirname "out/$1")"
    head -c "$2K" /dev/zero | tr '\0' "${3:-x}" 1<>"out/$1"
}

# part STEP writes this rank's file of a save.
part() { put "step-$1/rank$RANK" "$1"; }

# mark STEP writes the marker of torch.distributed.checkpoint.
mark() { put "step-$1/.metadata" "$1"; }

# obey SEAT runs the scripts that the test names in that seat's FIFO.
obey() {
    exec 9<>"$ORDERS/seat-$1"
    echo "up, resuming from ${TRAINIT_RESUME_FROM-nothing}"
    while :; do
        read -r order <&9 || continue
        # shellcheck disable=SC1090
        . "$order"
        : >"$order.done"
    done
}
