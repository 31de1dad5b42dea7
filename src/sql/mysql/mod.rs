//! MySQL and MariaDB.

mod catalog;
pub mod values;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use sqlx::error::DatabaseError;
use sqlx::mysql::{MySqlConnectOptions, MySqlConnection, MySqlDatabaseError, MySqlQueryResult};
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, Executor};

use super::catalog::{Cascade, Name, Routine, Table};
use super::link::{CACHED_STATEMENTS, Described, Link, Param, RowSink, drain, texts};
use super::{Fault, FaultKind, TransactionId, fault};

/// Outside strict mode a value that does not fit is cut or clamped.
const SESSION: &str = "SET SESSION autocommit = 1, completion_type = 0, \
    sql_mode = CONCAT(@@sql_mode, ',STRICT_ALL_TABLES'); \
    SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED";

pub struct MySql {
    connection: MySqlConnection,
    /// Set up by the first transaction.
    writer: Option<Writer>,
}

struct Writer {
    /// A named lock that the connection holds for life. Unlike a connection's id, it means nothing
    /// to a restarted server.
    id: TransactionId,
    begin: &'static str,
}

pub fn options(url: &str) -> sqlx::Result<MySqlConnectOptions> {
    // A route's SQL means what it does in any other client.
    let options = url.parse::<MySqlConnectOptions>()?.pipes_as_concat(false);
    let options = options.timezone("+00:00".to_owned()).charset("utf8mb4");
    Ok(options.statement_cache_capacity(CACHED_STATEMENTS).disable_statement_logging())
}

impl MySql {
    pub async fn connect(options: &MySqlConnectOptions, timeout: Duration) -> Result<MySql, Fault> {
        let mut connection = options.connect().await.map_err(to_fault)?;
        // The server does not notice that we have left while it waits for a lock.
        let sql = format!("{SESSION}; SET innodb_lock_wait_timeout = {}", timeout.as_secs() + 1);
        connection.execute(AssertSqlSafe(sql)).await.map_err(to_fault)?;
        Ok(MySql { connection, writer: None })
    }

    async fn become_writer(&mut self) -> Result<Writer, Fault> {
        let id = format!("forebay-{:032x}", fastrand::u128(..));
        let sql = "SELECT GET_LOCK(?, 0), @@log_bin AND @@binlog_format = 'STATEMENT'";
        let [locked, logs_statements] = texts(self, sql, &[&id]).await?.pop().unwrap_or_default();
        if locked != "1" {
            return Err(Fault::new(FaultKind::Statement, "the database grants no named lock"));
        }
        // A statement log rules out READ COMMITTED; SERIALIZABLE also reads the latest commits.
        let begin = match logs_statements.as_str() {
            "1" => "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; START TRANSACTION",
            _ => "START TRANSACTION",
        };
        Ok(Writer { id: TransactionId(id), begin })
    }
}

#[async_trait]
impl Link for MySql {
    async fn query(
        &mut self,
        sql: Arc<str>,
        params: Vec<Param>,
        each: RowSink<'_>,
    ) -> Result<u64, Fault> {
        let query = params.into_iter().fold(sqlx::query(AssertSqlSafe(sql)), values::attach);
        let affected = MySqlQueryResult::rows_affected;
        drain(&mut self.connection, query, values::decode, affected, each).await.map_err(to_fault)
    }

    async fn script(&mut self, sql: &'static str) -> Result<(), Fault> {
        self.connection.execute(sql).await.map(drop).map_err(to_fault)
    }

    async fn begin(&mut self) -> Result<TransactionId, Fault> {
        let writer = match self.writer.take() {
            Some(writer) => writer,
            None => self.become_writer().await?,
        };
        let (id, begin) = (writer.id.clone(), writer.begin);
        self.writer = Some(writer);
        self.script(begin).await.map(|()| id)
    }

    /// The connection that ran the transaction was dropped, but the server may not know.
    async fn has_ended(&mut self, transaction: &TransactionId) -> Result<bool, Fault> {
        let holder = texts(self, "SELECT IS_USED_LOCK(?)", &[&transaction.0]).await?.pop();
        let Some(holder) = holder.and_then(|[id]| id.parse::<u64>().ok()) else { return Ok(true) };
        // It fails if the connection has just gone, which the next look will show.
        _ = self.connection.execute(AssertSqlSafe(format!("KILL CONNECTION {holder}"))).await;
        Ok(false)
    }

    async fn close(self: Box<Self>) {
        _ = self.connection.close().await;
    }

    async fn table(&mut self, name: &Name) -> Result<Option<Table>, Fault> {
        catalog::table(self, name).await
    }

    async fn cascades(&mut self, table: &Table) -> Result<Vec<Cascade>, Fault> {
        catalog::cascades(self, table).await
    }

    async fn routine(&mut self, name: &str) -> Result<Option<Routine>, Fault> {
        catalog::routine(self, name).await
    }

    async fn describe(&mut self, sql: &str) -> Result<Described, Fault> {
        catalog::describe(self, sql).await
    }
}

fn to_fault(error: sqlx::Error) -> Fault {
    Fault::from_driver(&error, classify)
}

fn classify(error: &dyn DatabaseError) -> (FaultKind, &'static str) {
    match error.try_downcast_ref::<MySqlDatabaseError>().map_or(0, MySqlDatabaseError::number) {
        1205 | 3572 => fault::LOCKED,
        // A row changed since it was read, or a statement must be prepared again.
        1020 | 1615 => (FaultKind::Conflict, fault::REJECTED.1),
        1265 | 1366 => fault::MISFIT,
        1021 | 1114 | 1290 | 1836 => fault::READ_ONLY,
        1153 => (FaultKind::Connection, "the value is over the database's max_allowed_packet"),
        // Killed, shutting down, or failed during COMMIT.
        1053 | 1180 | 1317 | 1927 | 4031 => fault::UNAVAILABLE,
        _ => fault::classify_sqlstate(&error.code().unwrap_or_default()),
    }
}
