//! Reads `krb5.conf`. The library's own reader follows no includes, and refuses old settings that
//! distributions still ship.

use std::path::{Path, PathBuf};

use crate::os::host::{Facts, decode_lossy};

const DEEPEST_INCLUDE: u32 = 8;

#[derive(Default)]
pub struct Config {
    /// The files that were looked for, for messages.
    pub files: String,
    /// Each value in its order, with the section, the groups and the key that lead to it.
    values: Vec<(Vec<String>, String)>,
}

impl Config {
    /// Files that are missing are passed over, as MIT's tools do.
    pub fn load(facts: &Facts) -> Self {
        let mut options = facts.var("HADOOP_OPTS").unwrap_or_default().split_whitespace();
        let javas = || options.find_map(|it| it.strip_prefix("-Djava.security.krb5.conf="));
        let usual = || facts.system_path("/etc/krb5.conf").display().to_string();
        let files = facts.var("KRB5_CONFIG").or_else(javas).map_or_else(usual, Into::into);
        let mut config = Self::default();
        files.split(':').for_each(|file| config.read(file.as_ref(), 0));
        Self { files, ..config }
    }

    pub fn default_for(&self, key: &str) -> Option<&str> {
        self.all(&["libdefaults", key]).into_iter().next()
    }

    pub fn kdcs(&self, realm: &str) -> Vec<&str> {
        let lines = self.all(&["realms", realm, "kdc"]).into_iter();
        lines.filter_map(|line| line.split_whitespace().next()).collect()
    }

    /// By the host's own name, or else by the nearest domain.
    pub fn realm_of(&self, host: &str) -> Option<&str> {
        let domains = host.match_indices('.').flat_map(|(dot, _)| [&host[dot..], &host[dot + 1..]]);
        let mut names = std::iter::once(host).chain(domains);
        names.find_map(|name| self.all(&["domain_realm", name]).into_iter().next())
    }

    fn all(&self, path: &[&str]) -> Vec<&str> {
        let found = self.values.iter().filter(|(at, _)| at == path);
        found.map(|(_, value)| value.as_str()).collect()
    }

    fn read(&mut self, file: &Path, depth: u32) {
        if depth <= DEEPEST_INCLUDE
            && file.is_file()
            && let Ok(bytes) = std::fs::read(file)
        {
            self.parse(&decode_lossy(&bytes), depth);
        }
    }

    fn parse(&mut self, text: &str, depth: u32) {
        let mut path = Vec::new();
        for line in text.lines().map(str::trim).filter(|line| !line.starts_with(['#', ';'])) {
            let directive = line.split_once(char::is_whitespace);
            if let Some(("include", file)) = directive {
                self.read(file.trim().as_ref(), depth + 1);
            } else if let Some(("includedir", folder)) = directive {
                included_from(folder.trim()).iter().for_each(|file| self.read(file, depth + 1));
            } else if let Some(section) = line.strip_prefix('[') {
                path = vec![section.split(']').next().unwrap_or_default().to_owned()];
            } else if line.starts_with('}') {
                path.truncate(path.len().saturating_sub(1).max(1));
            } else if let Some((key, value)) = line.split_once('=') {
                let key = key.trim().trim_end_matches('*').to_owned();
                match value.trim() {
                    "" | "{" => path.push(key),
                    value => {
                        let value = value.trim_matches('"').to_owned();
                        self.values.push(([&path[..], &[key]].concat(), value));
                    }
                }
            }
        }
    }
}

/// Editors' backups and package managers' leftovers do not count.
fn included_from(folder: &str) -> Vec<PathBuf> {
    let counts = |name: &str| {
        (name.ends_with(".conf") && !name.starts_with('.'))
            || name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    };
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let entries = entries.filter(|entry| entry.file_name().to_str().is_some_and(counts));
    let mut files: Vec<_> = entries.map(|entry| entry.path()).collect();
    files.sort();
    files
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn includes_groups_and_domains() {
        let folder = tempfile::tempdir().unwrap();
        let first = "[libdefaults]\r\n default_realm = A.COM\r\n[realms]\nA.COM = {\nkdc = one\n}";
        std::fs::write(folder.path().join("site.conf"), first).unwrap();
        std::fs::write(folder.path().join("site.conf.bak"), first).unwrap();
        let mut config = Config::default();
        let text = format!(
            "includedir {}\n[libdefaults]\n default_realm = B\n v4_name_convert = {{\n host = {{
             rcmd = host\n }}\n }}\n default_ccache_name = \"KCM:\"\n[realms]\n A.COM =\n {{
             # kdc = no\n kdc = two:750 # spare\n }}\n[domain_realm]\n .a.com = A.COM\n x.a.com = X",
            folder.path().display()
        );
        config.parse(&text, 0);
        assert_eq!(config.default_for("default_realm"), Some("A.COM"));
        assert_eq!(config.default_for("default_ccache_name"), Some("KCM:"));
        assert_eq!(config.kdcs("A.COM"), ["one", "two:750"]);
        let realms =
            ["nn.dc.a.com", "x.a.com", "nn.x.a.com", "b.com"].map(|it| config.realm_of(it));
        assert_eq!(realms, [Some("A.COM"), Some("X"), Some("X"), None]);
    }
}
