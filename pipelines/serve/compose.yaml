# voxshard beside Orthanc, both published on this machine's loopback alone. See docs/serve.md.
services:
  voxshard:
    build:
      context: ../..
      dockerfile: pipelines/serve/Dockerfile
    command: [--dicom-port, "11112", --send-to, "ORTHANC@orthanc:4242", --allow, ORTHANC]
    environment:
      VOXSHARD_TOKEN: ${VOXSHARD_TOKEN:?set it to 16 or more letters and digits}
    volumes:
      - ${MODEL:?set it to the whole path of an export}:/model:ro
      - spool:/spool
    ports: ["127.0.0.1:8000:8000"]
    init: true
    restart: unless-stopped

  orthanc:
    image: orthancteam/orthanc
    environment:
      ORTHANC_JSON: |
        {
          "DicomAet": "ORTHANC",
          "DicomModalities": {"voxshard": ["VOXSHARD", "voxshard", 11112]},
          "RegisteredUsers": {"orthanc": "${VOXSHARD_TOKEN}"}
        }
    volumes:
      - orthanc:/var/lib/orthanc/db
    ports: ["127.0.0.1:8042:8042", "127.0.0.1:4242:4242"]
    restart: unless-stopped

volumes:
  spool:
  orthanc:
