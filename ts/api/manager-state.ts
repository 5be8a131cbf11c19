// What a manager keeps: its driver, started on first use, and everything that it has opened.
import type { ManagerSettings, Outcome } from '../binding'
import { addressesOf, deadlineAmong } from '../common/checks'
import type { ConnectOptions, Deadline, ManagerStats } from '../common/types'
import { Driver, managerClosed } from '../runtime/driver'
import { Connection } from './connection'
import { closeAll, type Lifetime } from './connection-state'
import { connectionSettings, dialSettings } from './settings'

export class Owner {
  readonly connections = new Set<Connection>()
  /** Its listeners and meshes. */
  readonly servers = new Set<{ close(options?: Deadline): Promise<void> }>()
  readonly #lives = new Set<Lifetime>()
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

  async run(start: (ticket: number) => void, signal?: AbortSignal): Promise<Outcome> {
    const { driver } = this
    const outcome = await driver.run(start, signal)
    if (!this.#isClosed) return outcome
    driver.discard(outcome)
    throw managerClosed()
  }

  adopt(connection: Connection, life: Lifetime): void {
    this.connections.add(connection)
    this.#lives.add(life)
    life.onClosed.push(() => {
      this.connections.delete(connection)
      this.#lives.delete(life)
    })
  }

  async connect(address: unknown, options: ConnectOptions | undefined): Promise<Connection> {
    const [addresses, settings, dialling] = [addressesOf(address), connectionSettings(options), dialSettings(options)]
    const { driver } = this
    const { id } = await this.run(
      (ticket) => driver.core.connect(ticket, addresses, settings, dialling),
      deadlineAmong(options).signal,
    )
    const [connection, life] = Connection.open(driver, id)
    this.adopt(connection, life)
    life.handOut()
    return connection
  }

  stats(): ManagerStats {
    const idle = { registeredBytes: 0, registrationCache: { searches: 0, hits: 0, deletes: 0, bytes: 0 } }
    return { connections: this.connections.size, ...(this.#driver?.core.memoryStats() ?? idle) }
  }

  async close(deadline: Deadline): Promise<void> {
    this.#isClosed = true
    this.#driver?.cancelTasks()
    const closing = [...this.servers].map((server) => server.close(deadline))
    const outcomes = await Promise.allSettled([...closing, closeAll(this.#lives, deadline)])
    this.#driver?.core.stop()
    const failed = outcomes.find((outcome) => outcome.status === 'rejected')
    if (failed) throw failed.reason
  }
}
