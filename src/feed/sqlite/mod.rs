//! SQLite has no log. `data_version` says that someone has committed, which evicts every route, and
//! the triggers of `forebay setup` say in which rows.

mod triggers;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::{Instant, sleep_until};

use super::changes::Row;
use super::{Changes, Commit, Cover, Coverage, Feed, Log, Need, Position, broken};
use crate::route::Cell;
use crate::sql::{Dialect, Fault, FaultKind, Link, Param, Survey, Watcher, texts};

const POLL_PERIOD: Duration = Duration::from_millis(10);
const ROWS_AT_ONCE: usize = 2048;

pub struct Versions {
    feed: Arc<Feed>,
    /// Until the feed starts. Then writers share it, as the [`Watcher`].
    link: Option<Box<dyn Link>>,
    survey: Option<(Arc<Survey>, Vec<Cover>)>,
    schema_version: String,
    /// The last row of the triggers' table that has been read; `None` until it has been looked for.
    last_row: Option<i64>,
    /// Polls that have read all that there was.
    polls: Position,
    next_poll: Instant,
}

async fn value(link: &mut dyn Link, sql: &str) -> Result<String, Fault> {
    Ok(texts::<1>(link, sql, &[]).await?.concat().concat())
}

/// The id of the latest row that the triggers have logged, whether or not it is still there.
async fn last_logged(link: &mut dyn Link) -> Result<i64, Fault> {
    let sql = format!(
        "SELECT max(ifnull((SELECT max(id) FROM {0}), 0), \
         ifnull((SELECT seq FROM sqlite_sequence WHERE name = '{0}'), 0))",
        triggers::TABLE
    );
    Ok(value(link, &sql).await?.parse().unwrap_or_default())
}

impl Versions {
    pub async fn connect(feed: Arc<Feed>) -> Result<Versions, Fault> {
        let link = Some(feed.endpoint().connect().await?);
        let (survey, schema_version, last_row, polls) = Default::default();
        Ok(Versions {
            feed,
            link,
            survey,
            schema_version,
            last_row,
            polls,
            next_poll: Instant::now(),
        })
    }

    /// Returns whether it has read all that there is.
    async fn poll(&mut self, watcher: &mut Watcher, changes: &mut Changes) -> Result<bool, Fault> {
        let (survey, covers) = self.survey.clone().expect("it watches before it starts");
        watcher.look().await?;
        let schema_version = value(&mut *watcher.link, "PRAGMA schema_version").await?;
        if schema_version != self.schema_version {
            (self.schema_version, self.last_row) = (schema_version, None);
            changes.add_everything(&Commit::Visible, &survey);
            changes.add_schema_change(&Commit::Visible);
            return Ok(false);
        }
        if std::mem::take(&mut watcher.has_changed) {
            let untriggered =
                survey.tables.iter().zip(&covers).filter(|(_, cover)| **cover != Cover::Keys);
            untriggered.for_each(|(watched, _)| changes.add_table(&Commit::Visible, watched));
        }
        let Some(last_row) = self.last_row.as_mut().filter(|_| covers.contains(&Cover::Keys))
        else {
            return Ok(true);
        };
        let end = last_logged(&mut *watcher.link).await?;
        if end == *last_row {
            return Ok(true);
        }
        let (range, mut count) = (vec![Param::Int(*last_row), Param::Int(end)], 0);
        let mut each = |row: Vec<Cell>| {
            let id = row[0].text().and_then(|id| id.parse().ok()).unwrap_or_default();
            // The table keeps only its latest rows.
            if id != std::mem::replace(last_row, id) + 1 {
                changes.add_everything(&Commit::Visible, &survey);
            }
            take_row(&survey, row, changes);
            (count, changes.messages) = (count + 1, changes.messages + 1);
        };
        let sql = format!(
            "SELECT * FROM {} WHERE id > ?1 AND id <= ?2 ORDER BY id LIMIT {ROWS_AT_ONCE}",
            triggers::TABLE
        );
        watcher.link.query(sql.into(), range, &mut each).await?;
        // Someone has emptied it.
        if count < ROWS_AT_ONCE && std::mem::replace(last_row, end) != end {
            changes.add_everything(&Commit::Visible, &survey);
        }
        Ok(count < ROWS_AT_ONCE)
    }
}

/// Takes a row of the triggers' table: its id, the table's name, whether the rest tells keys, and values.
fn take_row(survey: &Survey, mut logged: Vec<Cell>, changes: &mut Changes) {
    let Some(watched) = survey.tables.iter().find(|it| Some(&*it.table.name) == logged[1].text())
    else {
        return;
    };
    if logged[2].text() != Some("1") {
        return changes.add_table(&Commit::Visible, watched);
    }
    _ = Dialect::Sqlite.present(&watched.columns, &mut logged[3..]);
    let mut row = Row::unknown(watched);
    (0..watched.columns.len())
        .zip(logged.drain(3..))
        .for_each(|(index, cell)| row.set(index, Some(cell)));
    changes.add(&Commit::Visible, watched, None, Some(&row));
}

#[async_trait]
impl Log for Versions {
    async fn obstacles(&mut self) -> Result<Vec<Need>, Fault> {
        Ok(Vec::new())
    }

    async fn watch(&mut self, survey: &Arc<Survey>) -> Result<Coverage, Fault> {
        let mut link = self.feed.endpoint().connect().await?;
        let coverage = triggers::inspect(&mut *link, survey).await?;
        if self.last_row.is_none() && coverage.tables.contains(&Cover::Keys) {
            self.last_row = Some(last_logged(&mut *link).await?);
        }
        link.close().await;
        self.survey = Some((survey.clone(), coverage.tables.clone()));
        Ok(coverage)
    }

    async fn start(&mut self) -> Result<Vec<Commit>, Fault> {
        let watcher =
            Watcher::new(self.link.take().ok_or_else(|| broken("started twice"))?).await?;
        *self.feed.database.echoes().watcher.lock().await = Some(watcher);
        Ok(Vec::new())
    }

    async fn ready(&mut self) {
        if self.next_poll > Instant::now() {
            sleep_until(self.next_poll).await;
        }
    }

    async fn read(&mut self, changes: &mut Changes) -> Result<(), Fault> {
        if self.next_poll > Instant::now() {
            return Ok(());
        }
        let mut watcher = self.feed.database.echoes().watcher.clone().lock_owned().await;
        match self.poll(watcher.as_mut().expect("it has started"), changes).await {
            Ok(true) => {
                (self.polls, self.next_poll) = (self.polls + 1, Instant::now() + POLL_PERIOD)
            }
            Ok(false) => {}
            // Another program has the file locked. Nothing is lost by looking later.
            Err(fault) if fault.kind == FaultKind::Timeout => {
                self.next_poll = Instant::now() + POLL_PERIOD
            }
            Err(fault) => return Err(fault),
        }
        Ok(())
    }

    fn position(&self) -> Position {
        self.polls
    }

    async fn mark(&mut self, _: &mut Changes) -> Result<Position, Fault> {
        self.next_poll = Instant::now();
        Ok(self.polls + 1)
    }

    async fn are_visible(&mut self, commits: &[&Commit]) -> Result<Vec<bool>, Fault> {
        Ok(vec![true; commits.len()])
    }
}
