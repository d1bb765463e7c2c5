//! Runs the fuzz targets of the settings' parsers briefly.

use crate::support::fuzz;

#[test]
#[ignore = "heavy: builds the fuzzer"]
fn the_job_file_tree_survives_fuzzing() {
    fuzz("job_file", 50_000);
}

#[test]
#[ignore = "heavy: builds the fuzzer"]
fn the_parser_of_python_values_survives_fuzzing() {
    fuzz("python", 100_000);
}
