//! Runs the tar walk's fuzz target briefly.

use crate::support::fuzz;

#[test]
#[ignore = "heavy: builds the fuzzer"]
fn the_tar_walk_survives_fuzzing() {
    fuzz("tar", 20_000);
}
