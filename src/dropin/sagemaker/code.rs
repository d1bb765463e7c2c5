//! Brings the user's code into `code/`.

use std::path::Path;

use super::request::Request;
use crate::base::error::{Context, Result};
use crate::data::{self, Unpack, UnsafeEntries};

/// Lies in `code/` from the start of a fetch to its end, so that half of one is never reused.
const UNFINISHED: &str = ".trainit-unfinished";

/// A folder that holds anything is used as it is, as the toolkit does.
pub async fn fetch(request: &Request, client: &data::Client) -> Result<()> {
    let (code, source) = (request.config.layout.code(), &request.code_source);
    let doing = format!("cannot write to {}", code.display());
    std::fs::create_dir_all(&code).or_infrastructure(&doing)?;
    let local = Path::new(source.strip_prefix("file://").unwrap_or(source));
    let marker = code.join(UNFINISHED);
    if local == code || (holds_code(&code) && !marker.exists()) {
        return Ok(());
    }
    let is_copied = source.ends_with(".zip") || source.ends_with('/') || local.is_dir();
    let fetch = data::Request {
        source: source.clone(),
        dest: code,
        unpack: if is_copied { Unpack::Never } else { Unpack::Auto },
        // It replaces what an unfinished fetch of other code left.
        overlay: true,
        env: request.s3_env(),
        unsafe_entries: UnsafeEntries::Skip,
        ..data::Request::default()
    };
    std::fs::write(&marker, "").or_infrastructure(&doing)?;
    let staged = client.stage(&[fetch]).await;
    staged
        .map_err(|error| error.context("cannot fetch the code in `sagemaker_submit_directory`"))?;
    std::fs::remove_file(marker).or_infrastructure(doing)
}

fn holds_code(code: &Path) -> bool {
    let mut entries = std::fs::read_dir(code).into_iter().flatten().flatten();
    entries.any(|entry| !entry.file_name().as_encoded_bytes().starts_with(b".trainit"))
}
