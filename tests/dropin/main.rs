//! `trainit train` in the place of SageMaker's toolkit and of PaddleCloud's start script.

#[path = "../support/mod.rs"]
mod support;

mod aws_mock;
mod base;
mod checkpoint;
mod cluster;
mod code;
mod configuration;
mod ending;
mod paddlecloud;
mod s3;
mod sdk;
mod styles;
mod switches;
mod toolkit;
