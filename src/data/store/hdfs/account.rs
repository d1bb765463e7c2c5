//! Which cluster a URL means, and who asks where there is no Kerberos.

use super::site::Site;
use crate::base::error::Error;
use crate::data::fault::Fallible;
use crate::data::store::url::Address;
use crate::os::host::Facts;

pub struct Account {
    pub user: String,
    /// A host or a name service, with or without a port.
    pub authority: String,
}

impl Account {
    pub fn of(at: &Address, site: &Site, facts: &Facts) -> Fallible<Self> {
        let scheme = format!("{}://", at.scheme);
        let default = site.default_fs().and_then(|fs| fs.strip_prefix(&scheme));
        let own = Some(at.authority.as_str()).filter(|it| !it.is_empty());
        let authority = own.or(default.map(|it| it.trim_end_matches('/'))).ok_or_else(|| {
            let cause = "the URL names no NameNode, and no site configuration gives fs.defaultFS";
            Error::settings(cause)
                .hint(format!("write {scheme}HOST:PORT/PATH, or set HADOOP_CONF_DIR"))
        })?;
        let (url_user, authority) = authority
            .rsplit_once('@')
            .map_or((None, authority), |(user, host)| (user.split(':').next(), host));
        let uid = nix::unistd::geteuid();
        let login = || Some(nix::unistd::User::from_uid(uid).ok()??.name);
        let user = url_user.or(facts.var("HADOOP_USER_NAME")).map(|user| user.trim().to_owned());
        let user = user.or_else(login).or(facts.var("USER").map(Into::into));
        Ok(Self { user: user.unwrap_or_else(|| uid.to_string()), authority: authority.into() })
    }
}
