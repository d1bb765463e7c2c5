//! Tells a web page from data. A server that wants a sign-in answers with a page, and with 200.

use std::path::Path;

use url::Url;

use crate::os::host::decode_lossy;

const PAGE_ENDINGS: [&str; 4] = ["html", "htm", "xhtml", "shtml"];
/// Only a page begins with one of these.
const PAGE_TAGS: &str = "html head body meta title form frameset";
/// Markdown and templates begin with these too, so they count only under the label of a page.
const FRAGMENT_TAGS: &str = "a b br button center div font h1 h2 h3 header iframe img input link \
    main nav noscript p pre script section span style table";
/// No file with one of these endings is text.
const BINARY_ENDINGS: &str = "7z arrow avro bz2 ckpt feather gguf gz h5 hdf5 npy npz onnx orc \
    parquet pt pth safetensors tar tfrecord tgz xz zip zst";
const SIGN_IN_WORDS: &str = "login signin sign_in sign-in log-in logon servicelogin authorize sso";

/// Whether an answer is a page, and not the one that a file of this name was meant to be. `reached`
/// is where the redirects ended, and `head` holds the first bytes, decoded.
pub fn is_stray_page(asked: &Url, reached: &Url, label: &str, head: &[u8], name: &Path) -> bool {
    let kind = label.split(';').next().unwrap_or_default().trim().to_lowercase();
    let labelled = matches!(&*kind, "text/html" | "application/xhtml+xml");
    let is_page = begins_as_page(head, labelled);
    if is_sign_in(reached) && !is_sign_in(asked) {
        // Such a page may hold no markup at all.
        return is_page || (labelled && !head.contains(&0));
    }
    let is_text = head.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace());
    let ending = name.extension().unwrap_or_default().to_ascii_lowercase();
    let wants_binary = BINARY_ENDINGS.split(' ').any(|binary| ending == binary);
    (is_page || (labelled && is_text && wants_binary)) && !names_a_page(name)
}

fn names_a_page(name: &Path) -> bool {
    let name = name.to_string_lossy().to_lowercase();
    let ending = name.trim_end_matches(".gz").rsplit_once('.');
    ending.is_some_and(|(_, ending)| PAGE_ENDINGS.contains(&ending))
}

fn is_sign_in(url: &Url) -> bool {
    let last = url.path().trim_end_matches('/').rsplit('/').next().unwrap_or_default();
    let stem = last.split(['.', ';']).next().unwrap_or_default().to_lowercase();
    SIGN_IN_WORDS.split(' ').any(|word| word == stem)
}

fn begins_as_page(head: &[u8], labelled: bool) -> bool {
    let text = decode_lossy(head).to_lowercase();
    let mut rest = text.trim_start();
    let preambles = [("<!--", "-->"), ("<?xml", "?>")];
    while let Some((_, end)) = preambles.iter().find(|(start, _)| rest.starts_with(start)) {
        let Some((_, after)) = rest.split_once(end) else { return labelled };
        rest = after.trim_start();
    }
    let Some(tag) = rest.strip_prefix('<') else {
        // PHP may print a warning first.
        return labelled && !text.contains('\0') && has_page_on_a_line_of_its_own(rest);
    };
    let mut words = tag.split(|c: char| c.is_whitespace() || "/>".contains(c));
    let tag = words.next().unwrap_or_default();
    let among = |tags: &str| tags.split(' ').any(|known| known == tag);
    match tag {
        "!doctype" => words.find(|word| !word.is_empty()) == Some("html"),
        _ => among(PAGE_TAGS) || (labelled && among(FRAGMENT_TAGS)),
    }
}

/// A table may quote a page, but not in this way. A WARC file does, and says what it is.
fn has_page_on_a_line_of_its_own(text: &str) -> bool {
    let begins_page = |line: &str| line.starts_with("<!doctype html") || line.starts_with("<html");
    !text.starts_with("warc/") && text.lines().any(|line| begins_page(line.trim_start()))
}
