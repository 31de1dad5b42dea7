//! What a log has brought: keys and routes to evict, each with the commit that changed them.

use std::sync::Arc;

use super::Position;
use crate::key::Scope;
use crate::route::{Cell, Change, Image, Router};
use crate::sql::{Survey, Watched};

/// A round is kept short, so that fences come down and clients are served between rounds.
const ROUND_ROWS: usize = 2048;

/// How to ask whether a commit is visible. A log can bring it earlier.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Commit {
    #[default]
    Visible,
    /// PostgreSQL's transaction id.
    Xid(u32),
    /// A place in MariaDB's binlog.
    At(Position),
    /// MySQL's source, with its tag if it has one, and number.
    Gtid(String, u64),
    /// With no GTIDs: the connection that made it.
    Thread(u32),
}

pub struct Batch {
    pub commit: Commit,
    pub scopes: Vec<Scope>,
    /// The schema must be looked at again before the log is read on.
    pub changes_schema: bool,
}

pub struct Changes {
    router: Arc<Router>,
    pub batches: Vec<Batch>,
    pub rows: usize,
    /// What the log has sent, whether or not it matters.
    pub messages: usize,
    /// There is a sign of something that only [`super::Log::mark`] finds out.
    pub wants_mark: bool,
}

/// One image of a row, in the columns of its [`Watched`].
#[derive(Clone)]
pub(super) struct Row {
    cells: Vec<Cell>,
    unknown: Vec<bool>,
}

impl Row {
    pub fn unknown(watched: &Watched) -> Row {
        let count = watched.columns.len();
        Row { cells: vec![Cell::Null; count], unknown: vec![true; count] }
    }

    pub fn set(&mut self, column: usize, cell: Option<Cell>) {
        (self.unknown[column], self.cells[column]) = (cell.is_none(), cell.unwrap_or(Cell::Null));
    }

    fn image<'a>(&'a self, watched: &'a Watched) -> Image<'a> {
        Image { columns: &watched.columns, cells: &self.cells, unknown: &self.unknown }
    }
}

impl Changes {
    pub fn new(router: Arc<Router>) -> Changes {
        Changes { router, batches: Vec::new(), rows: 0, messages: 0, wants_mark: false }
    }

    pub(super) fn has_room(&self) -> bool {
        self.rows.max(self.messages / 4) < ROUND_ROWS
            && !self.batches.last().is_some_and(|it| it.changes_schema)
    }

    fn batch(&mut self, commit: &Commit) -> &mut Batch {
        if self.batches.last().is_none_or(|last| last.commit != *commit) {
            self.batches.push(Batch {
                commit: commit.clone(),
                scopes: Vec::new(),
                changes_schema: false,
            });
        }
        self.batches.last_mut().expect("there is one now")
    }

    /// With neither image, any rows of the table may have changed.
    pub(super) fn add(
        &mut self,
        commit: &Commit,
        watched: &Watched,
        old: Option<&Row>,
        new: Option<&Row>,
    ) {
        let change = match (old.map(|it| it.image(watched)), new.map(|it| it.image(watched))) {
            (Some(old), Some(new)) => Change::Update(old, new),
            (Some(old), None) => Change::Delete(old),
            (None, Some(new)) => Change::Insert(new),
            (None, None) => Change::Unknown,
        };
        let mut scopes = std::mem::take(&mut self.batch(commit).scopes);
        watched.effects.cover(&self.router, change, &mut scopes);
        self.batch(commit).scopes = scopes;
        self.rows += usize::from(old.or(new).is_some());
    }

    pub(super) fn add_table(&mut self, commit: &Commit, watched: &Watched) {
        self.add(commit, watched, None, None);
    }

    pub(super) fn add_everything(&mut self, commit: &Commit, survey: &Survey) {
        survey.tables.iter().for_each(|watched| self.add_table(commit, watched));
    }

    pub fn add_schema_change(&mut self, commit: &Commit) {
        self.batch(commit).changes_schema = true;
    }
}
