//! `[redis]`, and its URL.

use std::path::PathBuf;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use serde::Deserialize;
use toml::Spanned;

use super::{Problem, Secret, units};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Redis {
    #[serde(default = "default_url")]
    pub url: Spanned<String>,
    #[serde(default = "default_prefix")]
    pub prefix: Spanned<String>,
    #[serde(default = "default_share")]
    pub share: bool,
    pub ca: Option<Spanned<PathBuf>>,
    pub sentinel_password: Option<Secret>,
    #[serde(default = "default_timeout", deserialize_with = "units::wait::<1, _>")]
    pub timeout: Duration,
    /// Commands that would otherwise be refused, such as `CONFIG SET`.
    #[serde(default)]
    pub allow: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Deployment {
    Standalone,
    /// With the master's name.
    Sentinel(String),
    Cluster,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

pub struct RedisUrl {
    pub deployment: Deployment,
    pub is_tls: bool,
    pub addresses: Vec<Address>,
    /// The words after AUTH.
    pub login: Vec<Vec<u8>>,
}

fn default_url() -> Spanned<String> {
    Spanned::new(0..0, "redis://127.0.0.1:6379".into())
}

fn default_prefix() -> Spanned<String> {
    Spanned::new(0..0, "forebay:".into())
}

fn default_share() -> bool {
    true
}

fn default_timeout() -> Duration {
    Duration::from_secs(5)
}

impl Address {
    pub fn parse(text: &str, default_port: u16) -> Option<Address> {
        let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
            Some((host, port)) => (host, port.parse().ok()?),
            None => (text, default_port),
        };
        Some(Address { host: host.trim_matches(['[', ']']).into(), port })
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

impl Redis {
    pub fn parsed_url(&self) -> Result<RedisUrl, Problem> {
        if self.prefix.get_ref().is_empty() {
            return Err(Problem::at(&self.prefix, "`prefix` is empty, and would hide every key"));
        }
        let url =
            parse_url(self.url.get_ref().trim()).map_err(|cause| Problem::at(&self.url, cause))?;
        match &self.ca {
            Some(ca) if !url.is_tls => {
                Err(Problem::at(ca, "`ca` needs a URL that starts with rediss"))
            }
            _ => Ok(url),
        }
    }
}

/// No part of the URL goes into a message: any of it might be a misplaced password.
fn parse_url(url: &str) -> Result<RedisUrl, &'static str> {
    const SCHEMES: &str =
        "`url` must start with redis://, redis+sentinel:// or redis+cluster://, or rediss for TLS";
    let (scheme, rest) = url.split_once("://").ok_or(SCHEMES)?;
    let (transport, kind) = scheme.split_once('+').unwrap_or((scheme, ""));
    let (login, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
    let (hosts, path) = rest.split_once('/').unwrap_or((rest, ""));
    let (deployment, default_port) = match (kind, path) {
        _ if !matches!(transport, "redis" | "rediss") => return Err(SCHEMES),
        _ if rest.contains('?') => {
            return Err("`url` takes no options; [redis] has settings for them");
        }
        ("sentinel", "") => return Err("a Sentinel URL ends in the master's name"),
        ("sentinel", name) => (Deployment::Sentinel(name.into()), 26379),
        ("", "" | "0") => (Deployment::Standalone, 6379),
        ("cluster", "" | "0") => (Deployment::Cluster, 6379),
        ("" | "cluster", _) => {
            return Err("`url` names no database: each client chooses with SELECT");
        }
        _ => return Err(SCHEMES),
    };
    let address =
        |text: &str| Address::parse(text.trim(), default_port).filter(|it| !it.host.is_empty());
    let addresses: Vec<_> = hosts
        .split(',')
        .map(address)
        .collect::<Option<_>>()
        .ok_or("`url` has a bad host or port")?;
    if deployment == Deployment::Standalone && addresses.len() > 1 {
        return Err("several hosts need redis+sentinel:// or redis+cluster://");
    }
    let words = login.splitn(2, ':').filter(|word| !word.is_empty());
    let login = words.map(|word| percent_decode_str(word).collect()).collect();
    Ok(RedisUrl { deployment, is_tls: transport == "rediss", addresses, login })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_of_each_kind() {
        let url = parse_url("rediss+sentinel://app:p@ss/w%3Ard@a,[::1]:7/main").unwrap();
        assert_eq!((url.deployment, url.is_tls), (Deployment::Sentinel("main".into()), true));
        assert_eq!(url.login, [&b"app"[..], b"p@ss/w:rd"]);
        assert_eq!(
            url.addresses.iter().map(Address::to_string).collect::<Vec<_>>(),
            ["a:26379", "::1:7"]
        );
        assert_eq!(parse_url("redis://:secret@host/0").unwrap().login, [b"secret"]);
        for bad in [
            "http://a",
            "redis://a/2",
            "redis://a,b",
            "redis://a:x",
            "redis+sentinel://a",
            "redis://",
        ] {
            assert!(parse_url(bad).is_err(), "{bad}");
        }
    }
}
