<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
  <object type="Machine" os_index="0" cpuset="0x00000fff,0xffffffff" complete_cpuset="0x00000fff,0xffffffff" nodeset="0x3" complete_nodeset="0x3" allowed_cpuset="0x00000fff,0xff3ffffc" allowed_nodeset="0x3">
    <info name="Description" value="A made-up node: 2 x 22 cores, the first two of each socket outside the cpuset; 4 GPUs in NVLink pairs"/>
    <object type="Package" os_index="0" cpuset="0x003fffff" complete_cpuset="0x003fffff" nodeset="0x1" complete_nodeset="0x1">
      <object type="NUMANode" os_index="0" cpuset="0x003fffff" complete_cpuset="0x003fffff" nodeset="0x1" complete_nodeset="0x1" local_memory="137438953472"/>
      <object type="Core" os_index="0" cpuset="0x00000001" complete_cpuset="0x00000001" nodeset="0x1" complete_nodeset="0x1"><object type="PU" os_index="0" cpuset="0x00000001" complete_cpuset="0x00000001" nodeset="0x1" complete_nodeset="0x1"/></object>
      <object type="Core" os_index="1" cpuset="0x00000002" complete_cpuset="0x00000002" nodeset="0x1" complete_nodeset="0x1"><object type="PU" os_index="1" cpuset="0x00000002" complete_cpuset="0x00000002" nodeset="0x1" complete_nodeset="0x1"/></object>
      <object type="Core" os_index="2" cpuset="0x00000004" complete_cpuset="0x00000004" nodeset="0x1" complete_nodeset="0x1"><object type="PU" os_index="2" cpuset="0x00000004" complete_cpuset="0x00000004" nodeset="0x1" complete_nodeset="0x1"/></object>
      <object type="Core" os_index="3" cpuset="0x00000008" complete_cpuset="0x00000008" nodeset="0x1" complete_nodeset="0x1"><object type="PU" os_index="3" cpuset="0x00000008" complete_cpuset="0x00000008" nodeset="0x1" complete_nodeset="0x1"/></object>
      <object type="Core" os_index="4" cpuset="0x00000010" complete_cpuset="0x00000010" nodeset="0x1" complete_nodeset="0x1"><object type="PU" os_index="4" cpuset="0x00000010" complete_cpuset="0x00000010" nodeset="0x1" complete_nodeset="0x1"/></object>
      <object type="Core" os_index="5" cpuset="0x00000020" complete_cpuset="0x00000020" nodeset="0x1" complete_nodeset="0x1"><object type="PU" os_index="5" cpuset="0x00000020" complete_cpuset="0x00000020" nodeset="0x1" complete_nodeset="0x1"/></object>
      <object type="Core" os_index="6" cpuset="0x00000040" complete_cpuset="0x00000040" nodeset="0x1" complete_nodeset="0x1"><object type="PU" os_index="6" cpuset="0x00000040" complete_cpuset="0x00000040" nodeset="0x1" complete_nodeset="0x1"/></object>
      <object type="Core" os_index="7" cpuset="0x00000080" complete_cpuset="0x00000080" nodeset="0x1" complete_nodeset="0x1"><object type="PU" os_index="7" cpuset="0x00000080" complete_cpuset="0x00000080" nodeset="0x1" complete_nodeset="0x1"/></object>
      <object type="Core" os_index="8" cpuset="0x00000100" complete_cpuset="0x00000100" nodeset="0x1" complete_nodeset="0x1"><object type="PU" os_index="8" cpuset="0x00000100" complete_cpuset="0x00000100" nodeset="0x1" complete_nodeset="0x1"/></object>
      <object type="Core" os_index="9" cpuset="0x00000200" complete_cpuset="0x00000200" nodeset="0x1" complete_nodeset="0x1"><object type="PU" os_index="9" cpuset="0x00000200" complete_cpuset="0x00000200" nodeset="0x1" complete_nodeset="0x1"/></object>
      <object type="Core" os_index="10" cpuset="0x00000400" complete_cpuset="0x00000400" nodeset="0x1" complete_nodeset="0x1"><object type="PU" os_index="10" cpuset="0x00000400" complete_cpuset="0x00000400" nodeset="0x1" complete_nodeset="0x1"/></object>
      <object type="Core" os_index="11" cpuset="0x00000800" complete_cpuset="0x00000800" nodeset="0x1" complete_nodeset="0x1"><object type="PU" os_index="11" cpuset="0x00000800" complete_cpuset="0x00000800" nodeset="0x1" complete_nodeset="0x1"/></object>
      <object type="Core" os_index="12" cpuset="0x00001000" complete_cpuset="0x00001000" nodeset="0x1" complete_nodeset="0x1"><object type="PU" os_index="12" cpuset="0x00001000" complete_cpuset="0x00001000" nodeset="0x1" complete_nodeset="0x1"/></object>
      <object type="Core" os_index="13" cpuset="0x00002000" complete_cpuset="0x00002000" nodeset="0x1" complete_nodeset="0x1"><object type="PU" os_index="13" cpuset="0x00002000" complete_cpuset="0x00002000" nodeset="0x1" complete_nodeset="0x1"/></object>
      <object type="Core" os_index="14" cpuset="0x00004000" complete_cpuset="0x00004000" nodeset="0x1" complete_nodeset="0x1"><object type="PU" os_index="14" cpuset="0x00004000" complete_cpuset="0x00004000" nodeset="0x1" complete_nodeset="0x1"/></object>
      <object type="Core" os_index="15" cpuset="0x00008000" complete_cpuset="0x00008000" nodeset="0x1" complete_nodeset="0x1"><object type="PU" os_index="15" cpuset="0x00008000" complete_cpuset="0x00008000" nodeset="0x1" complete_nodeset="0x1"/></object>
      <object type="Core" os_index="16" cpuset="0x00010000" complete_cpuset="0x00010000" nodeset="0x1" complete_nodeset="0x1"><object type="PU" os_index="16" cpuset="0x00010000" complete_cpuset="0x00010000" nodeset="0x1" complete_nodeset="0x1"/></object>
      <object type="Core" os_index="17" cpuset="0x00020000" complete_cpuset="0x00020000" nodeset="0x1" complete_nodeset="0x1"><object type="PU" os_index="17" cpuset="0x00020000" complete_cpuset="0x00020000" nodeset="0x1" complete_nodeset="0x1"/></object>
      <object type="Core" os_index="18" cpuset="0x00040000" complete_cpuset="0x00040000" nodeset="0x1" complete_nodeset="0x1"><object type="PU" os_index="18" cpuset="0x00040000" complete_cpuset="0x00040000" nodeset="0x1" complete_nodeset="0x1"/></object>
      <object type="Core" os_index="19" cpuset="0x00080000" complete_cpuset="0x00080000" nodeset="0x1" complete_nodeset="0x1"><object type="PU" os_index="19" cpuset="0x00080000" complete_cpuset="0x00080000" nodeset="0x1" complete_nodeset="0x1"/></object>
      <object type="Core" os_index="20" cpuset="0x00100000" complete_cpuset="0x00100000" nodeset="0x1" complete_nodeset="0x1"><object type="PU" os_index="20" cpuset="0x00100000" complete_cpuset="0x00100000" nodeset="0x1" complete_nodeset="0x1"/></object>
      <object type="Core" os_index="21" cpuset="0x00200000" complete_cpuset="0x00200000" nodeset="0x1" complete_nodeset="0x1"><object type="PU" os_index="21" cpuset="0x00200000" complete_cpuset="0x00200000" nodeset="0x1" complete_nodeset="0x1"/></object>
      <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[10-10]">
        <object type="PCIDev" pci_busid="0000:10:00.0" pci_type="0302 [10de:20b5] [10de:1533] a1">
          <object type="OSDev" name="cuda0" subtype="CUDA" osdev_type="5">
            <info name="GPUModel" value="NVIDIA A100 80GB PCIe"/>
            <info name="CUDAGlobalMemorySize" value="83886080"/>
          </object>
          <object type="OSDev" name="nvml0" subtype="NVML" osdev_type="1" gp_index="1000">
            <info name="NVIDIAUUID" value="GPU-6513270e-269e-4d37-b2a7-4de452e6b438"/>
          </object>
        </object>
        <object type="PCIDev" pci_busid="0000:10:01.0" pci_type="0302 [10de:20b5] [10de:1533] a1">
          <object type="OSDev" name="cuda1" subtype="CUDA" osdev_type="5">
            <info name="GPUModel" value="NVIDIA A100 80GB PCIe"/>
            <info name="CUDAGlobalMemorySize" value="83886080"/>
          </object>
          <object type="OSDev" name="nvml1" subtype="NVML" osdev_type="1" gp_index="1001">
            <info name="NVIDIAUUID" value="GPU-d23f0824-128b-4f33-8c5c-7fd0a6a3a450"/>
          </object>
        </object>
      </object>
    </object>
    <object type="Package" os_index="1" cpuset="0x00000fff,0xffc00000" complete_cpuset="0x00000fff,0xffc00000" nodeset="0x2" complete_nodeset="0x2">
      <object type="NUMANode" os_index="1" cpuset="0x00000fff,0xffc00000" complete_cpuset="0x00000fff,0xffc00000" nodeset="0x2" complete_nodeset="0x2" local_memory="137438953472"/>
      <object type="Core" os_index="0" cpuset="0x00400000" complete_cpuset="0x00400000" nodeset="0x2" complete_nodeset="0x2"><object type="PU" os_index="22" cpuset="0x00400000" complete_cpuset="0x00400000" nodeset="0x2" complete_nodeset="0x2"/></object>
      <object type="Core" os_index="1" cpuset="0x00800000" complete_cpuset="0x00800000" nodeset="0x2" complete_nodeset="0x2"><object type="PU" os_index="23" cpuset="0x00800000" complete_cpuset="0x00800000" nodeset="0x2" complete_nodeset="0x2"/></object>
      <object type="Core" os_index="2" cpuset="0x01000000" complete_cpuset="0x01000000" nodeset="0x2" complete_nodeset="0x2"><object type="PU" os_index="24" cpuset="0x01000000" complete_cpuset="0x01000000" nodeset="0x2" complete_nodeset="0x2"/></object>
      <object type="Core" os_index="3" cpuset="0x02000000" complete_cpuset="0x02000000" nodeset="0x2" complete_nodeset="0x2"><object type="PU" os_index="25" cpuset="0x02000000" complete_cpuset="0x02000000" nodeset="0x2" complete_nodeset="0x2"/></object>
      <object type="Core" os_index="4" cpuset="0x04000000" complete_cpuset="0x04000000" nodeset="0x2" complete_nodeset="0x2"><object type="PU" os_index="26" cpuset="0x04000000" complete_cpuset="0x04000000" nodeset="0x2" complete_nodeset="0x2"/></object>
      <object type="Core" os_index="5" cpuset="0x08000000" complete_cpuset="0x08000000" nodeset="0x2" complete_nodeset="0x2"><object type="PU" os_index="27" cpuset="0x08000000" complete_cpuset="0x08000000" nodeset="0x2" complete_nodeset="0x2"/></object>
      <object type="Core" os_index="6" cpuset="0x10000000" complete_cpuset="0x10000000" nodeset="0x2" complete_nodeset="0x2"><object type="PU" os_index="28" cpuset="0x10000000" complete_cpuset="0x10000000" nodeset="0x2" complete_nodeset="0x2"/></object>
      <object type="Core" os_index="7" cpuset="0x20000000" complete_cpuset="0x20000000" nodeset="0x2" complete_nodeset="0x2"><object type="PU" os_index="29" cpuset="0x20000000" complete_cpuset="0x20000000" nodeset="0x2" complete_nodeset="0x2"/></object>
      <object type="Core" os_index="8" cpuset="0x40000000" complete_cpuset="0x40000000" nodeset="0x2" complete_nodeset="0x2"><object type="PU" os_index="30" cpuset="0x40000000" complete_cpuset="0x40000000" nodeset="0x2" complete_nodeset="0x2"/></object>
      <object type="Core" os_index="9" cpuset="0x80000000" complete_cpuset="0x80000000" nodeset="0x2" complete_nodeset="0x2"><object type="PU" os_index="31" cpuset="0x80000000" complete_cpuset="0x80000000" nodeset="0x2" complete_nodeset="0x2"/></object>
      <object type="Core" os_index="10" cpuset="0x00000001,0x00000000" complete_cpuset="0x00000001,0x00000000" nodeset="0x2" complete_nodeset="0x2"><object type="PU" os_index="32" cpuset="0x00000001,0x00000000" complete_cpuset="0x00000001,0x00000000" nodeset="0x2" complete_nodeset="0x2"/></object>
      <object type="Core" os_index="11" cpuset="0x00000002,0x00000000" complete_cpuset="0x00000002,0x00000000" nodeset="0x2" complete_nodeset="0x2"><object type="PU" os_index="33" cpuset="0x00000002,0x00000000" complete_cpuset="0x00000002,0x00000000" nodeset="0x2" complete_nodeset="0x2"/></object>
      <object type="Core" os_index="12" cpuset="0x00000004,0x00000000" complete_cpuset="0x00000004,0x00000000" nodeset="0x2" complete_nodeset="0x2"><object type="PU" os_index="34" cpuset="0x00000004,0x00000000" complete_cpuset="0x00000004,0x00000000" nodeset="0x2" complete_nodeset="0x2"/></object>
      <object type="Core" os_index="13" cpuset="0x00000008,0x00000000" complete_cpuset="0x00000008,0x00000000" nodeset="0x2" complete_nodeset="0x2"><object type="PU" os_index="35" cpuset="0x00000008,0x00000000" complete_cpuset="0x00000008,0x00000000" nodeset="0x2" complete_nodeset="0x2"/></object>
      <object type="Core" os_index="14" cpuset="0x00000010,0x00000000" complete_cpuset="0x00000010,0x00000000" nodeset="0x2" complete_nodeset="0x2"><object type="PU" os_index="36" cpuset="0x00000010,0x00000000" complete_cpuset="0x00000010,0x00000000" nodeset="0x2" complete_nodeset="0x2"/></object>
      <object type="Core" os_index="15" cpuset="0x00000020,0x00000000" complete_cpuset="0x00000020,0x00000000" nodeset="0x2" complete_nodeset="0x2"><object type="PU" os_index="37" cpuset="0x00000020,0x00000000" complete_cpuset="0x00000020,0x00000000" nodeset="0x2" complete_nodeset="0x2"/></object>
      <object type="Core" os_index="16" cpuset="0x00000040,0x00000000" complete_cpuset="0x00000040,0x00000000" nodeset="0x2" complete_nodeset="0x2"><object type="PU" os_index="38" cpuset="0x00000040,0x00000000" complete_cpuset="0x00000040,0x00000000" nodeset="0x2" complete_nodeset="0x2"/></object>
      <object type="Core" os_index="17" cpuset="0x00000080,0x00000000" complete_cpuset="0x00000080,0x00000000" nodeset="0x2" complete_nodeset="0x2"><object type="PU" os_index="39" cpuset="0x00000080,0x00000000" complete_cpuset="0x00000080,0x00000000" nodeset="0x2" complete_nodeset="0x2"/></object>
      <object type="Core" os_index="18" cpuset="0x00000100,0x00000000" complete_cpuset="0x00000100,0x00000000" nodeset="0x2" complete_nodeset="0x2"><object type="PU" os_index="40" cpuset="0x00000100,0x00000000" complete_cpuset="0x00000100,0x00000000" nodeset="0x2" complete_nodeset="0x2"/></object>
      <object type="Core" os_index="19" cpuset="0x00000200,0x00000000" complete_cpuset="0x00000200,0x00000000" nodeset="0x2" complete_nodeset="0x2"><object type="PU" os_index="41" cpuset="0x00000200,0x00000000" complete_cpuset="0x00000200,0x00000000" nodeset="0x2" complete_nodeset="0x2"/></object>
      <object type="Core" os_index="20" cpuset="0x00000400,0x00000000" complete_cpuset="0x00000400,0x00000000" nodeset="0x2" complete_nodeset="0x2"><object type="PU" os_index="42" cpuset="0x00000400,0x00000000" complete_cpuset="0x00000400,0x00000000" nodeset="0x2" complete_nodeset="0x2"/></object>
      <object type="Core" os_index="21" cpuset="0x00000800,0x00000000" complete_cpuset="0x00000800,0x00000000" nodeset="0x2" complete_nodeset="0x2"><object type="PU" os_index="43" cpuset="0x00000800,0x00000000" complete_cpuset="0x00000800,0x00000000" nodeset="0x2" complete_nodeset="0x2"/></object>
      <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[90-90]">
        <object type="PCIDev" pci_busid="0000:90:00.0" pci_type="0302 [10de:20b5] [10de:1533] a1">
          <object type="OSDev" name="cuda2" subtype="CUDA" osdev_type="5">
            <info name="GPUModel" value="NVIDIA A100 80GB PCIe"/>
            <info name="CUDAGlobalMemorySize" value="83886080"/>
          </object>
          <object type="OSDev" name="nvml2" subtype="NVML" osdev_type="1" gp_index="1002">
            <info name="NVIDIAUUID" value="GPU-9531985d-5d9d-49f8-9818-e811892f902b"/>
          </object>
        </object>
        <object type="PCIDev" pci_busid="0000:90:01.0" pci_type="0302 [10de:20b5] [10de:1533] a1">
          <object type="OSDev" name="cuda3" subtype="CUDA" osdev_type="5">
            <info name="GPUModel" value="NVIDIA A100 80GB PCIe"/>
            <info name="CUDAGlobalMemorySize" value="83886080"/>
          </object>
          <object type="OSDev" name="nvml3" subtype="NVML" osdev_type="1" gp_index="1003">
            <info name="NVIDIAUUID" value="GPU-36f675cc-81e7-4ef5-a8e2-5d940ed90475"/>
          </object>
        </object>
      </object>
    </object>
  </object>
  <distances2 type="OSDev" nbobjs="4" kind="9" name="NVLinkBandwidth" indexing="gp">
    <indexes length="20">1000 1001 1002 1003 </indexes>
    <u64values length="19">1000000 300000 0 0 </u64values>
    <u64values length="19">300000 1000000 0 0 </u64values>
    <u64values length="19">0 0 1000000 300000 </u64values>
    <u64values length="19">0 0 300000 1000000 </u64values>
  </distances2>
</topology>
