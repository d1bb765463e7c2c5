//! The folders that SageMaker gives a container.

use std::path::{Path, PathBuf};

use crate::os::host::Facts;

const DEFAULT_BASE: &str = "/opt/ml";

#[derive(Debug, Clone)]
pub struct Layout {
    base: PathBuf,
}

impl Layout {
    pub fn new(facts: &Facts) -> Self {
        let base = Path::new(facts.var("SAGEMAKER_BASE_DIR").unwrap_or(DEFAULT_BASE));
        // The script runs in `code/`, from where a relative base would lead nowhere.
        Self { base: std::path::absolute(base).unwrap_or_else(|_| base.into()) }
    }

    pub fn exists(&self) -> bool {
        self.base.is_dir()
    }

    pub fn code(&self) -> PathBuf {
        self.base.join("code")
    }

    pub fn model(&self) -> PathBuf {
        self.base.join("model")
    }

    pub fn input(&self) -> PathBuf {
        self.base.join("input")
    }

    pub fn config(&self) -> PathBuf {
        self.input().join("config")
    }

    pub fn channel(&self, name: &str) -> PathBuf {
        self.input().join("data").join(name)
    }

    pub fn output(&self) -> PathBuf {
        self.base.join("output")
    }

    pub fn output_data(&self) -> PathBuf {
        self.output().join("data")
    }

    pub fn intermediate(&self) -> PathBuf {
        self.output().join("intermediate")
    }
}
