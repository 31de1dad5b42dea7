//! The parts of a running proxy, wired together.

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

use crate::cache::{Alone, Cache, Parts};
use crate::clock::Clock;
use crate::command::{Clients, Scripts, Service, SlowLog, Users};
use crate::config::{Config, Problem, Tls};
use crate::fence::Fences;
use crate::local::Tier;
use crate::plain::{DATABASES, Keyspace};
use crate::sql::Database;
use crate::stats::Stats;
use crate::upstream::Upstream;
use crate::{jobs, server, tls};

pub struct Proxy {
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    address: SocketAddr,
    service: Arc<Service>,
}

/// All that the configuration names outside itself.
pub struct Backends {
    pub database: Database,
    upstream: Option<Upstream>,
    tls: Option<TlsAcceptor>,
}

impl Backends {
    pub async fn open(
        config: &Config,
        clock: Clock,
        stats: Arc<Stats>,
    ) -> Result<Backends, Problem> {
        let acceptor = |setting: &toml::Spanned<Tls>| {
            let (Tls { cert, key, client_ca }, path) =
                (setting.get_ref(), |it| config.directory.join(it));
            tls::acceptor(&path(cert), &path(key), client_ca.as_ref().map(path).as_deref())
                .map_err(|it| Problem::at(setting, it))
        };
        let tls = config.tls.as_ref().map(acceptor).transpose()?;
        let database = Database::open(config, clock, stats).await?;
        let upstream = match &config.redis {
            Some(redis) => Some(Upstream::open(redis, &config.directory, DATABASES).await?),
            None => None,
        };
        Ok(Backends { database, upstream, tls })
    }
}

impl Proxy {
    /// Checks the routes and binds the address. Nothing is served until [`Self::run`].
    pub async fn start(config: &Config) -> Result<Proxy, Problem> {
        let (stats, clock) = (Arc::new(Stats::default()), Clock::start());
        let Backends { database, upstream, tls } =
            Backends::open(config, clock, stats.clone()).await?;
        let wanted = config.address()?;
        let (address, listener) = server::listen(wanted)
            .and_then(|listener| Ok((listener.local_addr()?, listener)))
            .map_err(|error| {
                Problem::at(&config.listen, format!("cannot listen on {wanted}: {error}"))
            })?;
        let fences = Arc::new(Fences::new(Tier::new(config.cache.memory), config.routes.len()));
        let cache = Cache::new(Parts {
            router: database.router().clone(),
            fencing: Arc::new(Alone(fences.clone())),
            fences,
            store: Arc::new(database),
            clock,
            stats: stats.clone(),
            connections: config.database.connections,
            timeout: config.database.timeout,
        });
        let service = Service {
            cache,
            plain: Arc::new(Keyspace::new(config.cache.plain_memory, config.cache.plain_eviction)),
            upstream: upstream.map(Arc::new),
            stats,
            clients: Clients::default(),
            users: Users::new(config),
            scripts: Scripts::default(),
            slowlog: SlowLog::default(),
            limits: config.limits,
            port: address.port(),
            run_id: fastrand::u128(..),
        };
        Ok(Proxy { listener, tls, address, service: Arc::new(service) })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub async fn run(self, shutdown: impl Future<Output = ()>) {
        let (cache, mut background) = (self.service.cache.clone(), JoinSet::new());
        background.spawn(jobs::keep_filters_built(cache.clone()));
        background.spawn(jobs::sweep_tier(cache.clone()));
        background.spawn(jobs::sweep_plain_keys(self.service.plain.clone(), cache.clock));
        if let Some(upstream) = self.service.upstream.clone() {
            background.spawn(upstream.follow());
        }
        let lanes = tokio::spawn(cache.clone().run());
        server::serve(self.listener, self.tls, self.service, shutdown).await;
        cache.close();
        _ = tokio::time::timeout(cache.timeout, lanes).await;
    }
}
