//! The binlog of MySQL and MariaDB, read as a replica would, by file and position.

mod commits;
mod events;
mod rows;
mod server;
mod statements;
mod values;

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::{FutureExt, StreamExt};
use mysql_async::BinlogStream;
use mysql_async::binlog::events::Event;
use sqlx::mysql::MySqlConnectOptions;
use tokio::task::unconstrained;

use super::{Changes, Commit, Coverage, Feed, Log, Need, Position, broken};
use crate::sql::{Fault, Survey};
use events::Reader;
use server::Server;

pub struct Binlog {
    feed: Arc<Feed>,
    options: MySqlConnectOptions,
    server: Server,
    stream: Option<BinlogStream>,
    early: Option<Option<mysql_async::Result<Event>>>,
    reader: Option<Reader>,
    last_mark: Position,
}

/// Files are numbered in their extension.
fn position(file: &[u8], offset: u64) -> Position {
    let digits = file.rsplit(|&byte| byte == b'.').next().unwrap_or_default();
    let number = digits
        .iter()
        .take_while(|it| it.is_ascii_digit())
        .fold(0, |sum: u64, digit| sum.wrapping_mul(10).wrapping_add((digit - b'0').into()));
    Position::from(number) << 64 | Position::from(offset)
}

impl Binlog {
    pub async fn connect(feed: Arc<Feed>, options: &MySqlConnectOptions) -> Result<Binlog, Fault> {
        let (server, options) =
            (Server::new(feed.endpoint().connect().await?).await?, options.clone());
        Ok(Binlog { feed, options, server, stream: None, early: None, reader: None, last_mark: 0 })
    }

    fn reader(&mut self) -> &mut Reader {
        self.reader.as_mut().expect("it watches before it starts")
    }
}

#[async_trait]
impl Log for Binlog {
    async fn obstacles(&mut self) -> Result<Vec<Need>, Fault> {
        match self.feed.has_one_server("SELECT @@hostname, @@datadir, @@server_id").await? {
            true => Ok(self.server.obstacles()),
            false => Ok(vec![Need::other_server()]),
        }
    }

    async fn watch(&mut self, survey: &Arc<Survey>) -> Result<Coverage, Fault> {
        // The feed's own user may have no right to see the tables.
        let mut link = self.feed.database.endpoint().connect().await?;
        let tables = rows::Tables::read(&mut *link, survey).await?;
        let names = statements::Names::read(&mut *link, survey).await?;
        link.close().await;
        let (feed, is_mariadb) = (self.feed.clone(), self.server.is_mariadb);
        match &mut self.reader {
            Some(reader) => reader.watch(tables, names),
            None => self.reader = Some(Reader::new(feed, is_mariadb, tables, names)),
        }
        self.server.coverage(survey).await
    }

    async fn start(&mut self) -> Result<Vec<Commit>, Fault> {
        let (file, offset) = self.server.end().await?;
        self.last_mark = position(file.as_bytes(), offset);
        self.reader().position = self.last_mark;
        self.stream = Some(server::stream(&self.options, &file, offset).await.map_err(broken)?);
        // The first event shows that the server has agreed.
        self.ready().await;
        if let Some(Some(Err(error))) = &self.early {
            return Err(broken(error));
        }
        commits::under_way(&mut self.server, self.last_mark).await
    }

    async fn ready(&mut self) {
        if let Some(stream) = self.stream.as_mut().filter(|_| self.early.is_none()) {
            self.early = Some(stream.next().await);
        }
    }

    async fn read(&mut self, changes: &mut Changes) -> Result<(), Fault> {
        while changes.has_room() {
            unconstrained(self.ready()).now_or_never();
            let Some(event) = self.early.take() else { break };
            let event =
                event.ok_or_else(|| broken("the server ended the stream"))?.map_err(broken)?;
            self.reader().take(&event, changes);
            changes.messages += 1;
        }
        Ok(())
    }

    fn position(&self) -> Position {
        self.reader.as_ref().map_or(0, |reader| reader.position)
    }

    async fn mark(&mut self, _: &mut Changes) -> Result<Position, Fault> {
        let (file, offset) = self.server.end().await?;
        let mark = position(file.as_bytes(), offset);
        if mark < std::mem::replace(&mut self.last_mark, mark) {
            Err(broken("the binlog was reset"))
        } else {
            Ok(mark)
        }
    }

    async fn are_visible(&mut self, commits: &[&Commit]) -> Result<Vec<bool>, Fault> {
        commits::are_visible(&mut self.server, commits).await
    }
}
