//! Hadoop's site configuration, read as Hadoop reads it: with includes, trimming and `${...}`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::os::host::{Facts, decode_lossy};

pub const HA_LIST: &str = "dfs.ha.namenodes.";
/// A name service and a NameNode's id may follow, each after a dot.
pub const RPC_ADDRESS: &str = "dfs.namenode.rpc-address";
const DEEPEST_INCLUDE: u32 = 8;
/// Hadoop's own limit.
const MOST_SUBSTITUTIONS: u32 = 20;

#[derive(Debug, Clone, Default)]
pub struct Site {
    pub values: HashMap<String, String>,
}

impl Site {
    pub fn load(facts: &Facts) -> Result<Self> {
        let home = facts.var("HADOOP_HOME").map(Path::new);
        let in_home = home.iter().flat_map(|home| ["etc/hadoop", "conf"].map(|dir| home.join(dir)));
        let usual = || in_home.chain(["/etc/hadoop/conf".into()]).find(|dir| dir.is_dir());
        let dir = facts.var("HADOOP_CONF_DIR").map(PathBuf::from).or_else(usual);
        let names = ["hadoop-site.xml", "core-site.xml", "hdfs-site.xml"];
        let mut raw = HashMap::new();
        for file in dir.iter().flat_map(|dir| names.map(|name| dir.join(name))) {
            read(&file, 0, &mut raw)?;
        }
        let values =
            raw.iter().map(|(name, value)| (name.clone(), expand(value, &raw, facts))).collect();
        Ok(Self { values })
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    pub fn uses_kerberos(&self) -> bool {
        self.get("hadoop.security.authentication")
            .is_some_and(|kind| !kind.eq_ignore_ascii_case("simple"))
    }

    /// Whether it names a key server, and so may have encryption zones.
    pub fn has_key_provider(&self) -> bool {
        let keys = ["hadoop.security.key.provider.path", "dfs.encryption.key.provider.uri"];
        keys.iter().any(|key| self.get(key).is_some())
    }

    pub fn default_fs(&self) -> Option<&str> {
        self.get("fs.defaultFS").or(self.get("fs.default.name"))
    }
}

/// The port is empty if there is none.
pub fn split_port(authority: &str) -> (&str, &str) {
    authority.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')).unwrap_or((authority, ""))
}

fn read(path: &Path, depth: u32, values: &mut HashMap<String, String>) -> Result<()> {
    let doing = format!("cannot read {}", path.display());
    let bytes = match std::fs::read(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(()),
        bytes => bytes.or_error(ErrorKind::Settings, &doing)?,
    };
    if depth > DEEPEST_INCLUDE {
        return Err(Error::settings(format!("{doing}: includes are nested too deeply")));
    }
    let text = decode_lossy(&bytes);
    let text = text.trim_start();
    if text.is_empty() {
        return Ok(());
    }
    let options = roxmltree::ParsingOptions { allow_dtd: true, ..Default::default() };
    let document = roxmltree::Document::parse_with_options(text, options)
        .or_error(ErrorKind::Settings, &doing)?;
    for node in document.descendants() {
        let field = |name| {
            let element = node.children().find(|child| child.has_tag_name(name));
            element.and_then(|element| element.text()).or(node.attribute(name)).map(str::trim)
        };
        match (node.tag_name().name(), node.attribute("href")) {
            ("include", Some(href)) => {
                read(&path.with_file_name(href.trim_start_matches("file://")), depth + 1, values)?
            }
            ("property", _) => {
                let pair = field("name").zip(field("value").filter(|value| !value.is_empty()));
                values.extend(pair.map(|(name, value)| (name.into(), value.into())));
            }
            _ => {}
        }
    }
    Ok(())
}

fn expand(value: &str, values: &HashMap<String, String>, facts: &Facts) -> String {
    let mut text = value.to_owned();
    for _ in 0..MOST_SUBSTITUTIONS {
        let Some((before, rest)) = text.split_once("${") else { break };
        let Some((name, after)) = rest.split_once('}') else { break };
        let replacement = match name.strip_prefix("env.") {
            Some(name) => name
                .split_once(":-")
                .map_or(facts.var(name), |(name, default)| facts.var(name).or(Some(default))),
            None => values.get(name).map(String::as_str),
        };
        let Some(replacement) = replacement else { break };
        text = format!("{before}{replacement}{after}");
    }
    text
}
