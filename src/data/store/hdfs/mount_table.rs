//! A viewfs mount table: which file systems a path or a pattern of the view leads to.

use globset::Glob;
use percent_encoding::percent_decode_str;

use super::path::{names, normalised};
use super::site::Site;
use crate::base::error::Error;
use crate::data::fault::Fallible;
use crate::data::store::object::WILDCARDS;
use crate::data::store::url::Address;

pub struct MountTable {
    name: String,
    /// Sorted, so a mount comes before those inside it. A fallback is the mount at `/`.
    mounts: Vec<(String, Address)>,
}

/// The share that one mount has of a path.
pub struct Share {
    pub mount: String,
    /// What is left of the path below the mount.
    pub rest: String,
    pub target: Address,
}

impl MountTable {
    /// The table that a URL is read through, if any.
    pub fn name_in(at: &Address, site: &Site) -> Option<String> {
        let by_default = site.default_fs().and_then(|fs| fs.strip_prefix("viewfs:"));
        let authority = match (at.authority.as_str(), by_default) {
            ("", Some(default)) => default.trim_matches('/'),
            _ if at.scheme != "viewfs" => return None,
            (authority, _) => authority,
        };
        let unnamed = site.get("fs.viewfs.mounttable.default.name.key").unwrap_or("default");
        Some(if authority.is_empty() { unnamed } else { authority }.into())
    }

    /// Fails with the reason if only Hadoop itself could follow `path`.
    pub fn load(name: &str, path: &str, site: &Site) -> Result<Self, String> {
        let prefix = format!("fs.viewfs.mounttable.{name}.link");
        let (mut mounts, mut foreign) = (Vec::new(), Vec::new());
        for (key, value) in &site.values {
            let Some(link) = key.strip_prefix(&prefix) else { continue };
            let mount = match link {
                "Fallback" | "MergeSlash" => Some("/"),
                link => link.strip_prefix('.'),
            };
            match mount.zip(target(value, site)) {
                Some((mount, target)) => mounts.push((normalised(mount), target)),
                // A regular expression may match anywhere.
                None if link.starts_with("Regex") => foreign.push(("/", key)),
                None => foreign.push((link.find('/').map_or("/", |at| &link[at..]), key)),
            }
        }
        mounts.sort_by(|a, b| a.0.cmp(&b.0));
        let table = Self { name: name.into(), mounts };
        let hidden_by_link =
            |mount: &str| mount == "/" && table.owner(path).is_some_and(|it| it != "/");
        match foreign.iter().find(|(mount, _)| meets(mount, path) && !hidden_by_link(mount)) {
            Some((_, key)) => Err(format!("trainit does not itself follow {key}")),
            None if table.mounts.is_empty() => {
                Err(format!("the site configuration has no mount table `{name}`"))
            }
            None => Ok(table),
        }
    }

    /// The innermost mount that holds a path.
    pub fn owner(&self, path: &str) -> Option<&str> {
        let holds = |mount: &&str| std::path::Path::new(path).starts_with(mount);
        self.mounts.iter().map(|(mount, _)| mount.as_str()).rfind(holds)
    }

    pub fn shares(&self, path: &str) -> Fallible<Vec<Share>> {
        let owner = self.owner(path).unwrap_or("/");
        let mounts = self.mounts.iter().filter(|(mount, _)| meets(mount, path));
        let share = |(mount, at): &(String, Address)| {
            let rest = names(path).skip(names(mount).count()).collect::<Vec<_>>().join("/");
            let path = normalised(&format!("{}/{rest}", at.path)).split_off(1);
            let target = Address { path, ..at.clone() };
            Share { mount: mount.clone(), rest, target }
        };
        let inside_owner = |(mount, _): &&(String, _)| names(mount).count() >= names(owner).count();
        let shares: Vec<_> = mounts.filter(inside_owner).map(share).collect();
        if shares.is_empty() {
            let cause = format!("{path} is under no mount of the table `{}`", self.name);
            return Err(Error::data(cause).hint(self.listing()).into());
        }
        Ok(shares)
    }

    /// Where files below `path` are written to.
    pub fn only_target(&self, path: &str) -> Fallible<Address> {
        let mut shares = self.shares(path).unwrap_or_default();
        match shares.pop() {
            Some(share) if shares.is_empty() && self.owner(path).is_some() => Ok(share.target),
            _ => {
                let cause = format!("{path} is not within one mount of the table `{}`", self.name);
                Err(Error::settings(cause).hint(self.listing()).into())
            }
        }
    }

    fn listing(&self) -> String {
        let mounts: Vec<_> = self.mounts.iter().take(20).map(|(mount, _)| &**mount).collect();
        format!("its mounts include {}", mounts.join(", "))
    }
}

/// Whether one of the two lies in the other. The path may be a pattern.
fn meets(mount: &str, path: &str) -> bool {
    names(mount).zip(names(path)).all(|(name, pattern)| {
        let matches = |glob: Glob| glob.compile_matcher().is_match(name);
        name == pattern || (pattern.contains(WILDCARDS) && Glob::new(pattern).is_ok_and(matches))
    })
}

/// `None` for a link that leads into a view again, or to several places.
fn target(url: &str, site: &Site) -> Option<Address> {
    let (scheme, rest) = url.split_once(":/").filter(|_| !url.contains(','))?;
    let (authority, path) = match rest.strip_prefix('/') {
        Some(rest) => rest.split_once('/').unwrap_or((rest, "")),
        None => ("", rest),
    };
    let path = percent_decode_str(path).decode_utf8_lossy().into_owned();
    let at = Address { scheme: scheme.to_ascii_lowercase(), authority: authority.into(), path };
    (at.scheme != "viewfs" && (at.scheme != "hdfs" || MountTable::name_in(&at, site).is_none()))
        .then_some(at)
}
