//! The parts of a running proxy, wired together.

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::cache::{Alone, Cache, Parts};
use crate::clock::Clock;
use crate::command::{Clients, Service};
use crate::config::{Config, Problem};
use crate::fence::Fences;
use crate::local::Tier;
use crate::plain::Keyspace;
use crate::sql::Database;
use crate::stats::Stats;
use crate::{jobs, server};

pub struct Proxy {
    listener: TcpListener,
    address: SocketAddr,
    service: Arc<Service>,
}

impl Proxy {
    /// Checks the routes and binds the address. Nothing is served until [`Self::run`].
    pub async fn start(config: &Config) -> Result<Proxy, Problem> {
        let stats = Arc::new(Stats::default());
        let database = Database::open(config, stats.clone()).await?;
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
            clock: Clock::start(),
            stats: stats.clone(),
            connections: config.database.connections,
            timeout: config.database.timeout,
        });
        let service = Service {
            cache,
            plain: Arc::new(Keyspace::new(config.cache.plain_memory)),
            stats,
            clients: Clients::default(),
            password: config.password.as_ref().map(|password| password.get_ref().clone()),
            limits: config.limits,
            port: address.port(),
            run_id: fastrand::u128(..),
        };
        Ok(Proxy { listener, address, service: Arc::new(service) })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub async fn run(self, shutdown: impl Future<Output = ()>) {
        let (cache, mut background) = (self.service.cache.clone(), JoinSet::new());
        background.spawn(jobs::keep_filters_built(cache.clone()));
        background.spawn(jobs::sweep_tier(cache.clone()));
        background.spawn(jobs::sweep_plain_keys(self.service.plain.clone(), cache.clock));
        let lanes = tokio::spawn(cache.clone().run());
        server::serve(self.listener, self.service, shutdown).await;
        cache.close();
        _ = tokio::time::timeout(cache.timeout, lanes).await;
    }
}
