//! The configuration file, turned into settings that are valid without a database.

mod route;
mod source;
mod tree;
mod units;

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

pub use route::{Format, RouteConfig, Writes};
pub use source::{Problem, Source};

const MAX_REQUEST_BYTES: usize = 512 << 20;
const MAX_ROUTES: usize = 10_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    #[serde(default = "default_listen")]
    pub listen: Spanned<String>,
    pub password: Option<Spanned<String>>,
    pub protected: Option<bool>,
    #[serde(default, deserialize_with = "units::within::<0, 1024, _>")]
    pub workers: usize,
    #[serde(default)]
    pub plain: Vec<String>,
    pub database: Database,
    #[serde(default)]
    pub cache: Cache,
    #[serde(default)]
    pub limits: Limits,
    #[serde(default, rename = "route")]
    pub routes: Vec<RouteConfig>,
    /// What relative paths are relative to.
    #[serde(skip)]
    pub directory: PathBuf,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Database {
    pub url: Spanned<String>,
    #[serde(default = "default_connections", deserialize_with = "units::within::<1, 1024, _>")]
    pub connections: usize,
    #[serde(default = "default_timeout", deserialize_with = "units::timeout")]
    pub timeout: Duration,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Cache {
    #[serde(deserialize_with = "units::size::<{ 1 << 16 }, { usize::MAX }, _>")]
    pub memory: usize,
    #[serde(deserialize_with = "units::size::<0, { usize::MAX }, _>")]
    pub plain_memory: usize,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Limits {
    #[serde(deserialize_with = "units::within::<1, { usize::MAX }, _>")]
    pub clients: usize,
    #[serde(deserialize_with = "units::size::<256, MAX_REQUEST_BYTES, _>")]
    pub request: usize,
}

fn default_listen() -> Spanned<String> {
    Spanned::new(0..0, "127.0.0.1:6380".into())
}

fn default_connections() -> usize {
    8
}

fn default_timeout() -> Duration {
    Duration::from_millis(1500)
}

impl Default for Cache {
    fn default() -> Cache {
        Cache { memory: 256 << 20, plain_memory: 256 << 20 }
    }
}

impl Default for Limits {
    fn default() -> Limits {
        Limits { clients: 10_000, request: 64 << 20 }
    }
}

impl Config {
    /// `environment` answers `${NAME}`.
    pub fn parse(
        source: &Source,
        environment: &dyn Fn(&str) -> Option<String>,
    ) -> Result<Config, Problem> {
        let tree = tree::parse(&source.text, environment)?;
        let mut config = Config::deserialize(toml::de::Deserializer::from(tree))?;
        config.directory = source.path.parent().unwrap_or(Path::new("")).to_owned();
        config.address()?;
        if let Some(route) = config.routes.get(MAX_ROUTES) {
            return Err(Problem::at(
                &route.key,
                format!("at most {MAX_ROUTES} routes are allowed"),
            ));
        }
        config.routes.iter().try_for_each(RouteConfig::validate)?;
        Ok(config)
    }

    /// The address to listen on, provided that it is safe to.
    pub fn address(&self) -> Result<SocketAddr, Problem> {
        if let Some(password) = self.password.as_ref().filter(|word| word.get_ref().is_empty()) {
            return Err(Problem::at(password, "`password` is empty: set one, or remove the line"));
        }
        let address = (self.listen.get_ref().to_socket_addrs().ok())
            .and_then(|found| found.min_by_key(SocketAddr::is_ipv6))
            .ok_or_else(|| {
                Problem::at(&self.listen, "`listen` must be a host and port, like 127.0.0.1:6380")
            })?;
        if !address.ip().is_loopback() && self.password.is_none() && self.protected != Some(false) {
            let advice = "to `listen` beyond loopback, set a `password`, or `protected = false`";
            return Err(Problem::at(&self.listen, advice));
        }
        Ok(address)
    }
}

#[cfg(test)]
mod tests;
