//! Asks KDCs for tickets, over TCP. Each call blocks.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::{Duration, SystemTime};

use rskrb5::Principal;
use rskrb5::client::{self, AsReqOptions, KdcError, KdcTransport, TgsReqOptions};
use rskrb5::keytab::Keytab;

use super::config::Config;
use super::credentials::{SIGN_IN, Ticket, full_name};
use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault};
use crate::data::store::hdfs::faults::clock_skew;

const PORT: u16 = 88;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const LONGEST_ANSWER: u32 = 1 << 20;
const MOST_REALMS: usize = 6;
/// AES in its four kinds, then 3DES and RC4, which old keytabs still have.
const CIPHERS: [i32; 6] = [18, 17, 20, 19, 16, 23];
const UNKNOWN_SERVICE: i32 = 7;

pub struct Kdc<'a> {
    config: &'a Config,
    /// Why the last request got no answer, for which the library's errors have no room.
    trouble: Option<Fault>,
}

impl<'a> Kdc<'a> {
    pub fn new(config: &'a Config) -> Self {
        Self { config, trouble: None }
    }

    pub fn sign_in(&mut self, user: &Principal, keytab: &Keytab) -> Fallible<Ticket> {
        let name: Vec<_> = user.components.iter().map(String::as_str).collect();
        let has_key = |cipher: &i32| keytab.find_key(&name, &user.realm, 0, *cipher).is_ok();
        let options = AsReqOptions::new(SystemTime::now(), nonce()).with_fast_negotiation(false);
        let options = options.with_etypes(Vec::from_iter(CIPHERS.into_iter().filter(has_key)));
        let ticket = client::login_tgt_with_keytab(self, user.clone(), keytab, options);
        ticket.map_err(|error| self.fault(error, user))
    }

    pub fn renew(&mut self, granting: &Ticket) -> Fallible<Ticket> {
        client::renew_tgt(self, granting, options()).map_err(|it| self.fault(it, &granting.client))
    }

    /// Goes from realm to realm, as their KDCs refer it. `None` if there is no such service.
    pub fn ticket_for(
        &mut self,
        service: &Principal,
        granting: &Ticket,
    ) -> Fallible<Option<Ticket>> {
        let mut held = granting.clone();
        for _ in 0..MOST_REALMS {
            held = match self.step_towards(service, &held) {
                Err(client::Error::Kdc(it)) if it.error_code == UNKNOWN_SERVICE => return Ok(None),
                next => next.map_err(|error| self.fault(error, &granting.client))?,
            };
            if held.service.components == service.components {
                return Ok(Some(held));
            }
        }
        Ok(None)
    }

    fn step_towards(
        &mut self,
        service: &Principal,
        held: &Ticket,
    ) -> Result<Ticket, client::Error> {
        let realm = held.service.components.last().cloned().unwrap_or_default();
        // A referral may have led beyond the realm in which the service was thought to be.
        let has_arrived = realm == service.realm || held.service.realm == service.realm;
        let wanted = if has_arrived { service } else { &Principal::tgt_service(&service.realm) };
        let wanted = Principal { realm: realm.clone(), ..wanted.clone() };
        let options = options().with_kdc_option_bits(client::KDC_OPTION_CANONICALIZE);
        let request = client::build_tgs_req_for_realm(held, &realm, wanted, options)?;
        let answer = self.send(&realm, &request.der)?;
        client::process_tgs_rep_with_referral(&request, &answer, &held.session_key)
    }

    fn ask(&self, realm: &str, request: &[u8]) -> Fallible<Vec<u8>> {
        let cause = format!("{} names no KDC for the realm {realm}", self.config.files);
        let hint = "point KRB5_CONFIG at a krb5.conf with a `kdc =` line; DNS is not searched";
        let mut fault = Error::settings(cause).hint(hint).into();
        for name in self.config.kdcs(realm).into_iter().filter(|name| !name.contains("://")) {
            let name = name.trim_start_matches("tcp/");
            let bare = |_| (name.trim_matches(['[', ']']), PORT).to_socket_addrs();
            let answer = name.to_socket_addrs().or_else(bare).and_then(|addresses| {
                let none = Err(io::ErrorKind::AddrNotAvailable.into());
                addresses
                    .fold(none, |answer, address| answer.or_else(|_| exchange(address, request)))
            });
            match answer {
                Ok(answer) => return Ok(answer),
                Err(error) => {
                    fault = Fault::Retryable(format!("cannot reach the KDC {name}: {error}"))
                }
            }
        }
        Err(fault)
    }

    fn fault(&mut self, error: client::Error, user: &Principal) -> Fault {
        self.trouble.take().unwrap_or_else(|| match error {
            client::Error::Kdc(refusal) => explain(&refusal, &full_name(user)),
            other => Error::settings(format!("{} cannot get a ticket: {other}", full_name(user)))
                .hint("check that kinit works with the same keytab or cache")
                .into(),
        })
    }
}

impl KdcTransport for Kdc<'_> {
    fn send(&mut self, realm: &str, request: &[u8]) -> Result<Vec<u8>, client::Error> {
        self.ask(realm, request).map_err(|fault| {
            let message = self.trouble.insert(fault).to_string();
            client::Error::Decode { target: "the KDC's answer", message }
        })
    }
}

fn exchange(address: SocketAddr, request: &[u8]) -> io::Result<Vec<u8>> {
    let mut stream = TcpStream::connect_timeout(&address, ANSWER_TIMEOUT)?;
    stream.set_read_timeout(Some(ANSWER_TIMEOUT))?;
    stream.set_write_timeout(Some(ANSWER_TIMEOUT))?;
    stream.write_all(&[&(request.len() as u32).to_be_bytes(), request].concat())?;
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let mut answer = vec![0; u32::from_be_bytes(length).min(LONGEST_ANSWER) as usize];
    stream.read_exact(&mut answer).map(|()| answer)
}

/// Some KDCs read it as a signed number.
fn nonce() -> u32 {
    rand::random::<u32>() >> 1
}

fn options() -> TgsReqOptions {
    TgsReqOptions::new(SystemTime::now(), nonce()).with_etypes(CIPHERS)
}

/// The codes are those of RFC 4120, section 7.5.9.
fn explain(refusal: &KdcError, user: &str) -> Fault {
    let (cause, hint) = match refusal.error_code {
        29 => return Fault::Retryable("the KDC is unavailable".into()),
        11 | 33 | 37 => return clock_skew("the KDC", refusal.stime),
        6 => (format!("the KDC does not know {user}"), "check the principal and its realm"),
        18 | 23 => (format!("the account {user} is locked or expired"), "have it restored"),
        24 | 31 => {
            (format!("the KDC does not accept the key of {user}"), "get a new keytab or ticket")
        }
        14 => (format!("the KDC and {user} share no cipher"), "get a keytab with AES keys"),
        32 => (format!("the ticket of {user} has expired"), SIGN_IN),
        code => {
            let text = refusal.text.as_deref().unwrap_or("no reason given").escape_debug();
            (format!("the KDC refused {user} with error {code}: {text}"), "see the KDC's log")
        }
    };
    Error::settings(cause).hint(hint).into()
}
