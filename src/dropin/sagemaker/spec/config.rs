//! The three files in `input/config`.

use super::hyperparameters::Hyperparameters;
use crate::base::error::Result;
use crate::base::python::Object;
use crate::job::platform::sagemaker::{ConfigFile, Layout, Resources};
use crate::job::settings::Problems;

pub struct Config {
    pub layout: Layout,
    pub hyperparameters: Hyperparameters,
    /// All of `inputdataconfig.json`, by channel name.
    pub channels: Object,
    pub resources: Resources,
}

impl Config {
    /// Reports the faults of all three files together.
    pub fn read(layout: Layout) -> Result<Self> {
        let mut problems = Problems::default();
        let (Some(hyperparameters), Some(channels), Some(resources)) = (
            problems.check(Hyperparameters::read(&layout)),
            problems.check(read_channels(&layout)),
            problems.check(Resources::read(&layout)),
        ) else {
            return Err(problems.take());
        };
        Ok(Self { layout, hyperparameters, channels, resources })
    }
}

fn read_channels(layout: &Layout) -> Result<Object> {
    let (file, channels) = ConfigFile::read(layout, "inputdataconfig.json")?;
    match channels.keys().find(|name| name.is_empty() || name.contains(['\0', '=', '/'])) {
        Some(name) => Err(file.error(name, "is not a valid channel name")),
        None => Ok(channels),
    }
}
