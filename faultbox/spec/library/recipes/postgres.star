# PostgreSQL's own errors, with their SQLSTATEs.

def _deadlock(query = "*", **options):
    """ERROR 40P01: the statement is a deadlock's victim, and its transaction is aborted."""
    return error(query = query, code = "40P01", message = "deadlock detected", **options)

def _lock_not_available(query = "*", **options):
    """ERROR 55P03: lock_timeout ran out."""
    return error(query = query, code = "55P03", message = "canceling statement due to lock timeout", **options)

def _serialization_failure(query = "*", **options):
    """ERROR 40001: the transaction must be retried."""
    message = "could not serialize access due to concurrent update"
    return error(query = query, code = "40001", message = message, **options)

def _too_many_connections(query = None, **options):
    """FATAL 53300: logins are refused, and open connections go on working."""
    command = "connect" if query == None else None
    message = "sorry, too many clients already"
    return error(query = query, command = command, code = "53300", message = message, **options)

def _read_only_transaction(query = None, **options):
    """ERROR 25006: writes fail as on a standby, and reads work."""
    message = "cannot execute INSERT in a read-only transaction"
    return error(query = query, command = _writes_unless(query), code = "25006", message = message, **options)

def _disk_full(query = None, **options):
    """ERROR 53100: writes find no space, and reads work."""
    message = 'could not extend file "base/5/16384": No space left on device'
    return error(query = query, command = _writes_unless(query), code = "53100", message = message, **options)

def _admin_shutdown(query = "*", **options):
    """FATAL 57P01: the server is shutting down, and closes the connection."""
    message = "terminating connection due to administrator command"
    return error(query = query, code = "57P01", message = message, **options)

def _connection_failure(query = "*", **options):
    """FATAL 08006: the connection has failed, and is closed."""
    return error(query = query, code = "08006", message = "connection to client lost", **options)

def _slow_query(duration = "3s", query = "*", **options):
    """Statements wait before they run."""
    return delay(delay = duration, query = query, **options)

def _slow_writes(duration = "3s", query = None, **options):
    """Writes wait before they run, and reads do not."""
    return delay(delay = duration, query = query, command = _writes_unless(query), **options)

def _writes_unless(query):
    return "write" if query == None else None

postgres = struct(
    deadlock = _deadlock,
    lock_not_available = _lock_not_available,
    serialization_failure = _serialization_failure,
    too_many_connections = _too_many_connections,
    read_only_transaction = _read_only_transaction,
    disk_full = _disk_full,
    admin_shutdown = _admin_shutdown,
    connection_failure = _connection_failure,
    slow_query = _slow_query,
    slow_writes = _slow_writes,
)
