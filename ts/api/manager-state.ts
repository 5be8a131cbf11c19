// What a manager keeps: its driver, started on first use, and everything that it has opened.
import type { AddressParts, ConnectionSettings, DialSettings, ManagerSettings, Outcome } from '../binding'
import { addressesOf, deadlineAmong } from '../common/checks'
import { CONNECTION_CLOSE, CONNECTION_OPEN } from '../common/diagnostics'
import { managerClosed } from '../common/errors'
import type { ConnectOptions, Deadline, ManagerStats } from '../common/types'
import { Driver } from '../runtime/driver'
import type { StartTask } from '../runtime/tasks'
import { Connection } from './connection'
import { type ConnectionState, closeAll } from './connection-state'
import { connectionSettings, dialSettings } from './settings'

/** A dial whose arguments have been checked. */
export interface Dial {
  addresses: (string | AddressParts)[]
  settings: ConnectionSettings
  dialling: DialSettings
  signal: AbortSignal | undefined
  keepsAlive: boolean
}

const UNUSED: Omit<ManagerStats, 'connections'> = {
  connectionsOpened: 0,
  connectionsFailed: 0,
  messagesSent: 0,
  messagesReceived: 0,
  bytesSent: 0,
  bytesReceived: 0,
  registeredBytes: 0,
  registrationCache: { searches: 0, hits: 0, deletes: 0, bytes: 0 },
}

export class ManagerState {
  readonly connections = new Set<Connection>()
  /** Its listeners and meshes, and the ends of patterns, which close their own connections. */
  readonly owners = new Set<{ close(options?: Deadline): Promise<unknown> }>()
  readonly #states = new Set<ConnectionState>()
  readonly #settings: ManagerSettings
  #driver: Driver | undefined
  #isClosed = false
  /** The engine has none once it has stopped. */
  #finalTotals: Partial<ManagerStats> = {}

  constructor(settings: ManagerSettings) {
    this.#settings = settings
  }

  checkOpen(): void {
    if (this.#isClosed) throw managerClosed()
  }

  get driver(): Driver {
    this.checkOpen()
    this.#driver ??= new Driver(this.#settings)
    return this.#driver
  }

  async run(start: StartTask, signal?: AbortSignal, keepsAlive = true): Promise<Outcome> {
    const { driver } = this
    const outcome = await driver.tasks.run(start, signal, keepsAlive)
    if (!this.#isClosed) return outcome
    driver.tasks.discard(outcome)
    throw managerClosed()
  }

  adopt(connection: Connection, state: ConnectionState, { pattern }: ConnectionSettings): void {
    this.connections.add(connection)
    if (pattern === undefined) this.#states.add(state)
    state.onClosed.push((info) => {
      this.connections.delete(connection)
      this.#states.delete(state)
      CONNECTION_CLOSE.publish({ connection, ...info })
    })
    CONNECTION_OPEN.publish({ connection })
  }

  async connect(address: unknown, options: ConnectOptions | undefined): Promise<Connection> {
    const addresses = addressesOf(address, options)
    const [settings, dialling] = [connectionSettings(options), dialSettings(options)]
    const { signal } = deadlineAmong(options)
    const [connection, state] = await this.dial({ addresses, settings, dialling, signal, keepsAlive: true })
    state.handOut()
    return connection
  }

  async dial({ addresses, settings, dialling, signal, keepsAlive }: Dial): Promise<[Connection, ConnectionState]> {
    const { driver } = this
    const { id } = await this.run(
      (core, task) => core.control.connect(task, addresses, settings, dialling),
      signal,
      keepsAlive,
    )
    const [connection, state] = Connection.open(driver, id as number)
    this.adopt(connection, state, settings)
    return [connection, state]
  }

  stats(): ManagerStats {
    const counters = this.#driver?.managerStats() ?? structuredClone(UNUSED)
    return { connections: this.connections.size, ...counters, ...this.#finalTotals }
  }

  async close(deadline: Deadline): Promise<void> {
    this.#isClosed = true
    this.#driver?.tasks.cancelAll(managerClosed)
    const closing = [...this.owners].map((owner) => owner.close(deadline))
    const outcomes = await Promise.allSettled([...closing, closeAll(this.#states, deadline)])
    const { connections: _open, registeredBytes: _bytes, registrationCache: _cache, ...totals } = this.stats()
    this.#finalTotals = totals
    this.#driver?.stop()
    const failed = outcomes.find((outcome) => outcome.status === 'rejected')
    if (failed) throw failed.reason
  }
}
