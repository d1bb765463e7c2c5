//! How many training nodes a job has.

use super::read::{Value, expected};
use super::scalars::number_in;
use crate::job::settings::schema::{self, Schema};

/// More nodes than any cluster has. It keeps a mistyped count or range from exhausting memory.
pub const MAX_NODES: u32 = 65_536;

/// `N`, or `MIN:MAX`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Nodes {
    /// `Some` for a range, even one such as `8:8`.
    pub min: Option<u32>,
    pub max: u32,
}

impl Value for Nodes {
    fn parse(text: &str) -> Result<Self, String> {
        let Some((min, max)) = text.split_once(':') else {
            let max =
                text.trim().parse().map_err(|_| expected("a whole number or MIN:MAX", text))?;
            return Ok(Self { min: None, max });
        };
        let range = number_in(min, 1..=MAX_NODES)
            .and_then(|min| Ok((min, number_in(max, min..=MAX_NODES)?)));
        let what = || format!("MIN:MAX with 1 <= MIN <= MAX <= {MAX_NODES}");
        let (min, max) = range.map_err(|_| expected(&what(), text))?;
        Ok(Self { min: Some(min), max })
    }

    fn schema() -> Schema {
        let range = schema::matching("[0-9]+|[0-9]+ *: *[0-9]+");
        schema::union(
            serde_json::json!({"type": ["integer"], "minimum": 0, "maximum": u32::MAX}),
            range,
        )
    }
}
