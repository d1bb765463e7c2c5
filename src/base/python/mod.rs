//! JSON values as Python reads and prints them. SageMaker's toolkit passes every hyperparameter
//! through `json.loads` and `str`, and scripts have come to depend on the result.

mod parse;
mod print;
mod value;

pub use self::parse::{Fault, parse, parse_file};
pub use self::print::{join, sorted};
pub use self::value::{Object, Value};
