//! Finds out what a bucket holds already, with few requests.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use md5::{Digest, Md5};

use super::client::Client;
use super::parts::{self, PART, PARTS_TAG};
use super::wire::{self, Entry, STAMP};
use crate::data::fault::{Fallible, Fault};
use crate::data::store::sink::Outgoing;

/// Up to so many keys are asked for one by one, all at once.
const FEW: usize = 32;
/// A page is worth its time if it settles so many keys.
const KEYS_PER_PAGE: usize = 100;
/// The sizes of parts that common tools cut, in MiB.
const OTHER_PARTS: [u64; 6] = [5, 15, 16, 50, 64, 100];

/// The entries of those `keys` that exist.
pub async fn find(client: &Client, mut keys: Vec<&str>) -> Fallible<HashMap<String, Entry>> {
    keys.sort_unstable();
    keys.dedup();
    let (mut found, mut groups, mut singles) =
        (HashMap::new(), vec![&keys[..]], Vec::<&str>::new());
    // A listing that turns out long is given up for narrower ones. Nothing relies on its order.
    while let Some(group) = groups.pop() {
        if group.iter().filter(|key| !found.contains_key(**key)).count() <= FEW {
            singles.extend(group);
            continue;
        }
        let prefix = common_start(group[0], group[group.len() - 1]);
        let keep = |entry: Entry| {
            if group.binary_search(&&*entry.key).is_ok() {
                found.insert(entry.key.clone(), entry);
            }
        };
        match wire::list(client, prefix, group.len().div_ceil(KEYS_PER_PAGE), keep).await {
            Ok(true) => {}
            Ok(false) => {
                let next = |key: &str| key[prefix.len()..].chars().next();
                groups.extend(group.chunk_by(|a, b| next(a) == next(b)));
            }
            // A signature may allow reading and not listing.
            Err(fault) if fault.is_refusal() => singles.extend(group),
            Err(fault) => return Err(fault),
        }
    }
    let heads = singles.into_iter().filter(|key| !found.contains_key(*key)).map(|key| async move {
        let answer = client.retry(|| wire::head(client, key)).await?;
        Ok::<_, Fault>(answer.map(|answer| (key.to_owned(), Entry::answered(key, &answer))))
    });
    let heads = futures::stream::iter(heads.collect::<Vec<_>>());
    let answers: Vec<_> = heads.buffer_unordered(client.limits.connections).try_collect().await?;
    found.extend(answers.into_iter().flatten());
    found.retain(|_, entry| !entry.is_folder);
    Ok(found)
}

fn common_start<'a>(first: &'a str, last: &str) -> &'a str {
    let same = first.chars().zip(last.chars()).take_while(|(a, b)| a == b);
    &first[..same.map(|(c, _)| c.len_utf8()).sum()]
}

/// Whether the object at `key`, last seen with the tag or MD5 `version`, has the bytes of `file`.
pub async fn holds(
    client: &Client,
    key: &str,
    version: &str,
    file: &Arc<Outgoing>,
) -> Fallible<bool> {
    // Reading a small file is quicker than asking.
    let small = file.size <= PART;
    if file.size == 0 || (small && has_tag(file, version).await?) {
        return file.confirm().map(|()| true);
    }
    let Some(answer) = client.retry(|| wire::head(client, key)).await? else { return Ok(false) };
    let (found, metadata) =
        (Entry::answered(key, &answer), |name| wire::metadata(client, answer.headers(), name));
    if found.size != Some(file.size) {
        return Ok(false);
    }
    let tag = metadata(PARTS_TAG).or(found.md5.as_deref()).or(found.version.as_deref());
    let tag = tag.filter(|&tag| !(small && tag == version)).unwrap_or_default();
    let same = metadata(STAMP) == Some(&file.stamp) || has_tag(file, tag).await?;
    file.confirm().map(|()| same)
}

/// Whether `tag` is the file's MD5, or that of its parts' MD5s. Under KMS it is neither.
async fn has_tag(file: &Arc<Outgoing>, tag: &str) -> Fallible<bool> {
    let (digest, count) = tag.split_once('-').map_or((tag, None), |(it, count)| (it, Some(count)));
    if digest.len() != 32 || hex::decode(digest).is_err() {
        return Ok(false);
    }
    let Some(count) = count else {
        return Ok(md5(file, 0..file.size).await?.eq_ignore_ascii_case(tag));
    };
    let mut sizes = [PART].into_iter().chain(OTHER_PARTS.map(|mebibytes| mebibytes << 20));
    let fits = |&part: &u64| count.parse() == Ok(parts::layout(file.size, part).count());
    let Some(part) = sizes.find(fits) else { return Ok(false) };
    let digests: Vec<_> = parts::layout(file.size, part).map(|range| md5(file, range)).collect();
    let digests: Vec<_> = futures::stream::iter(digests).buffered(4).try_collect().await?;
    Ok(parts::joined_tag(&digests).is_some_and(|own| own.eq_ignore_ascii_case(tag)))
}

async fn md5(file: &Arc<Outgoing>, range: Range<u64>) -> Fallible<String> {
    const STEP: u64 = 1 << 20;
    let mut md5 = Md5::new();
    // In steps, so that a stop need not wait for a whole file.
    for start in range.clone().step_by(STEP as usize) {
        let (file, length) = (file.clone(), STEP.min(range.end - start) as usize);
        let step = move || {
            md5.update(file.read(start, length)?);
            file.confirm().map(|()| md5)
        };
        md5 = tokio::task::spawn_blocking(step).await??;
    }
    Ok(hex::encode(md5.finalize()))
}
