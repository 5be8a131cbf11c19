import { EventEmitter } from 'node:events'
import { deadlineOf, optionsOf, wrongType } from '../common/checks'
import { nothing, timedOut, watchDeadline } from '../common/deadline'
import { afterAdding, emitIn } from '../common/emitters'
import { errorAt, type WeftError } from '../common/errors'
import { type Deferred, deferred } from '../common/promises'
import { Queue } from '../common/queue'
import type { Address, Deadline, ListenOptions, SecureContext } from '../common/types'
import { Acceptor } from './acceptor'
import type { Connection } from './connection'
import type { ConnectionState } from './connection-state'
import type { ManagerState } from './manager-state'

/** The events of a {@link Listener}, with their arguments. */
export interface ListenerEvents {
  connection: [connection: Connection]
  /** A caller that failed its handshake, or callers that must wait because this process is out of descriptors. */
  rejected: [error: WeftError]
  close: []
}

/** Connections wait for a 'connection' listener, `accept()` or an iterator: none is missed. */
export class Listener extends EventEmitter<ListenerEvents> implements AsyncIterable<Connection>, AsyncDisposable {
  /** Where it listens, with the port that was picked. */
  readonly address: Address
  /** The address of each rail. */
  readonly addresses: readonly Address[]
  readonly #manager: ManagerState
  readonly #acceptor: Acceptor
  readonly #backlog = new Queue<[Connection, ConnectionState]>()
  readonly #waiters = new Queue<Deferred<Connection>>()
  #hasAnnouncedClose = false

  private constructor(manager: ManagerState, acceptor: Acceptor) {
    super()
    this.#manager = manager
    this.#acceptor = acceptor
    this.addresses = acceptor.addresses
    this.address = acceptor.addresses[0]
    manager.owners.add(this)
    acceptor.start({
      connection: (connection, state) => {
        this.#backlog.push([connection, state])
        this.#handOut()
      },
      emitter: this,
    })
  }

  /** @internal */
  static async open(manager: ManagerState, address: unknown, options: ListenOptions | undefined): Promise<Listener> {
    return new Listener(manager, await Acceptor.open(manager, address, options, false))
  }

  static {
    afterAdding(Listener.prototype, 'connection', (listener) => process.nextTick(() => listener.#handOut()))
  }

  #handOut(emits = true): void {
    while (this.#backlog.first && (this.#waiters.size > 0 || (emits && this.listenerCount('connection') > 0))) {
      const [connection, state] = this.#backlog.shift() as [Connection, ConnectionState]
      state.handOut()
      const waiter = this.#waiters.shift()
      if (waiter) waiter.resolve(connection)
      else emitIn(this.#acceptor.context, this, 'connection', connection)
    }
    this.#acceptor.driver.core.control.setBacklog(this.#acceptor.id, this.#backlog.size)
    if (!this.#acceptor.isStopped) return
    for (const waiter of this.#waiters.drain())
      waiter.reject(errorAt(this.address, 'ERR_CLOSED', 'the listener is closed'))
  }

  /** The next connection. Once the listener is closed and none waits, it rejects with ERR_CLOSED. */
  async accept(options?: Deadline): Promise<Connection> {
    const deadline = deadlineOf(options)
    deadline.signal?.throwIfAborted()
    const waiter = deferred<Connection>()
    const entry = this.#waiters.push(waiter)
    const expire = (reason: unknown) => {
      this.#waiters.remove(entry)
      waiter.reject(reason)
    }
    this.#handOut(false)
    if (entry.isQueued && deadline.timeoutMs === 0) expire(timedOut(this.address, 'accept', 0))
    return waiter.promise.finally(watchDeadline(deadline, this.address, 'accept', expire))
  }

  /** Stops listening and gracefully closes the connections that it accepted, unless `keepConnections`. */
  async close(options?: Deadline & { keepConnections?: boolean | undefined }): Promise<void> {
    const { keepConnections = false } = optionsOf(options)
    if (typeof keepConnections !== 'boolean') throw wrongType('keepConnections', 'a boolean', keepConnections)
    const closing = this.#acceptor.close(deadlineOf(options, 'keepConnections'), keepConnections)
    this.#handOut()
    try {
      await closing
    } finally {
      this.#manager.owners.delete(this)
      if (!this.#hasAnnouncedClose) {
        this.#hasAnnouncedClose = true
        emitIn(this.#acceptor.context, this, 'close')
      }
    }
  }

  /** Renews certificates, for connections from now on. Open ones go on. A part that cannot be used throws, and changes nothing. */
  setSecureContext(tls: SecureContext): void {
    this.#acceptor.setSecureContext(tls)
  }

  /** Lets the listener keep the process alive, as it does by default. */
  ref(): this {
    this.#acceptor.setRef(true)
    return this
  }

  /** Lets the process exit while it listens. */
  unref(): this {
    this.#acceptor.setRef(false)
    return this
  }

  /** Ends when the listener closes. `break` leaves it open. */
  [Symbol.asyncIterator](): AsyncIterableIterator<Connection> {
    const stop = new AbortController()
    const done = { value: undefined, done: true } as const
    return {
      next: () =>
        this.accept({ signal: stop.signal }).then(
          (value) => ({ value, done: false }),
          () => done,
        ),
      async return() {
        stop.abort()
        return done
      },
      [Symbol.asyncIterator]() {
        return this
      },
    }
  }

  /** `close()`, without throwing. */
  [Symbol.asyncDispose](): Promise<void> {
    return this.close().catch(nothing)
  }
}
