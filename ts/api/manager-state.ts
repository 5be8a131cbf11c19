// What a manager keeps: its driver, started on first use, and everything that it has opened.
import type { ManagerSettings, Outcome } from '../binding'
import { addressesOf, deadlineAmong } from '../common/checks'
import { managerClosed } from '../common/errors'
import type { ConnectOptions, Deadline, ManagerStats } from '../common/types'
import { Driver } from '../runtime/driver'
import type { StartTask } from '../runtime/tasks'
import { Connection } from './connection'
import { type ConnectionState, closeAll } from './connection-state'
import { connectionSettings, dialSettings } from './settings'

export class ManagerState {
  readonly connections = new Set<Connection>()
  /** Its listeners and meshes. */
  readonly servers = new Set<{ close(options?: Deadline): Promise<void> }>()
  readonly #states = new Set<ConnectionState>()
  readonly #settings: ManagerSettings
  #driver: Driver | undefined
  #isClosed = false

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

  async run(start: StartTask, signal?: AbortSignal): Promise<Outcome> {
    const { driver } = this
    const outcome = await driver.tasks.run(start, signal)
    if (!this.#isClosed) return outcome
    driver.tasks.discard(outcome)
    throw managerClosed()
  }

  adopt(connection: Connection, state: ConnectionState): void {
    this.connections.add(connection)
    this.#states.add(state)
    state.onClosed.push(() => {
      this.connections.delete(connection)
      this.#states.delete(state)
    })
  }

  async connect(address: unknown, options: ConnectOptions | undefined): Promise<Connection> {
    const [addresses, settings, dialling] = [addressesOf(address), connectionSettings(options), dialSettings(options)]
    const { driver } = this
    const { id } = await this.run(
      (core, task) => core.connect(task, addresses, settings, dialling),
      deadlineAmong(options).signal,
    )
    const [connection, state] = Connection.open(driver, id as number)
    this.adopt(connection, state)
    state.handOut()
    return connection
  }

  stats(): ManagerStats {
    const idle = { registeredBytes: 0, registrationCache: { searches: 0, hits: 0, deletes: 0, bytes: 0 } }
    return { connections: this.connections.size, ...(this.#driver?.core.memoryStats() ?? idle) }
  }

  async close(deadline: Deadline): Promise<void> {
    this.#isClosed = true
    this.#driver?.tasks.cancelAll(managerClosed)
    const closing = [...this.servers].map((server) => server.close(deadline))
    const outcomes = await Promise.allSettled([...closing, closeAll(this.#states, deadline)])
    this.#driver?.stop()
    const failed = outcomes.find((outcome) => outcome.status === 'rejected')
    if (failed) throw failed.reason
  }
}
